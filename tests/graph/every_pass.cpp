// What the CPU lacks for the passes that only GPUs need: the copy kernels, and merged variants.
#include <stdint.h>
#include <string.h>

#include <algorithm>
#include <array>
#include <utility>

typedef int (*Body)(uint64_t* slots, unsigned* geometry, size_t first, size_t end);

extern "C" int copy_rows(uint64_t* slots, unsigned*, size_t first, size_t end) {
    for (uint64_t* row = (uint64_t*)slots[0] + 4 * first; first < end; ++first, row += 4) {
        if (row[1]) memcpy((void*)row[0], (void*)row[1], row[2]);
        else memset((void*)row[0], row[3], row[2]);
    }
    return 0;
}

extern "C" int copy_few(uint64_t* slots, unsigned* geometry, size_t first, size_t end) {
    for (; first < end; ++first) {
        const uint64_t *row = slots + 1 + 3 * (first / geometry[0]), start = first % geometry[0] * slots[0];
        if (start < row[2]) memcpy((char*)row[0] + start, (char*)row[1] + start, std::min(slots[0], row[2] - start));
    }
    return 0;
}

// A body has no closure, so each variant takes one of a fixed stock.
constexpr size_t STOCK = 64;
static struct { Body body; size_t slot_count, rows; } variants[STOCK];

template <size_t NUMBER> int merged(uint64_t* slots, unsigned* geometry, size_t first, size_t end) {
    const auto [body, slot_count, rows] = variants[NUMBER];
    unsigned layer[7] = {geometry[0], geometry[1], 1, geometry[3], geometry[4], geometry[5], geometry[6]};
    const size_t blocks = size_t(layer[0]) * layer[1];
    for (; first < end; ++first)
        for (size_t row = first / blocks * rows, last = row + rows; row < last; ++row)
            if (int status = body((uint64_t*)slots[0] + row * slot_count, layer, first % blocks, first % blocks + 1)) return status;
    return 0;
}

template <size_t... NUMBERS> static std::array<Body, STOCK> stock(std::index_sequence<NUMBERS...>) { return {merged<NUMBERS>...}; }

// A kernel's handle points to its body, then its count of slots.
extern "C" Body merge(size_t number, const size_t* kernel, size_t rows) {
    variants[number] = {(Body)kernel[0], kernel[1], rows};
    return stock(std::make_index_sequence<STOCK>()).at(number);
}
