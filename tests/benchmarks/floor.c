// The driver's calls in a plain loop: what no binding can beat.
#include <stddef.h>

void repeat(int count, int (*call)(), const size_t* a) {
    while (count--) call(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]);
}
