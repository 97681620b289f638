"""Runs tasks over all cores.

A job is a list of tasks in dependency order, each cut into pieces. Its stream's thread and the crew's
helpers claim pieces in that order, so a piece only ever waits for pieces that are already running.

A lone copy or fill has a share for each thread instead, which takes from the others' once its own is done.
So the same bytes go to the same core each time, and may still be in its cache.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from cython.cimports.infinirt_core.plugin._calloc import zeroed
from cython.cimports.infinirt_core.plugin._threads.posix import (
    FOREVER,
    IN_ORDER,
    atomic_add,
    atomic_load,
    atomic_replace,
    atomic_swap,
    sched_getcpu,
)
from cython.cimports.infinirt_core.plugin._threads.structs import (
    CLOSING,
    MAX_PIECES,
    MAX_SHARES,
    Crew,
    Job,
    Piece,
    Share,
    Task,
)
from cython.cimports.infinirt_core.plugin._threads.threads import (
    counter_advance,
    counter_await,
    counter_init,
    counter_value,
    leave_core,
    now,
    start_thread,
)
from cython.cimports.posix.unistd import usleep

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

# Work that takes less than this is not worth handing to other cores.
WORTH_SHARING_PS = cython.declare(cython.size_t, 6_000_000)
PIECES_PER_THREAD = cython.declare(cython.size_t, 4)
# When a helper is late, the others split its share, and so end up to a step apart.
STEPS_PER_SHARE = cython.declare(cython.size_t, 8)
# A sleep ends up to a tenth of this late.
PIECE_SPIN_NANOSECONDS = cython.declare(cython.size_t, 1_000_000)


def new_crew(size: cython.size_t) -> cython.size_t:
    """Return a crew's address. `size` counts the thread that offers a job. Helpers start at the first one."""
    crew: cython.pointer[Crew] = cython.cast(cython.pointer[Crew], zeroed(1, cython.sizeof(Crew)))
    crew.size = size
    counter_init(cython.address(crew.offers))
    return cython.cast(cython.size_t, crew)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _threads(task: cython.pointer[Task]) -> cython.size_t:
    threads: cython.size_t = task.units * task.geometry[3] * task.geometry[4] * task.geometry[5]
    return threads


def most_pieces(crew: cython.pointer[Crew], task: cython.pointer[Task]) -> cython.size_t:
    pieces: cython.size_t = min(
        task.units, crew.size * PIECES_PER_THREAD, cython.cast(cython.size_t, MAX_PIECES)
    )
    return pieces if crew.size > 1 and not task.function.is_cooperative else 1


@cython.cdivision(True)
def count_pieces(crew: cython.pointer[Crew], task: cython.pointer[Task]) -> cython.size_t:
    """Cut by the function's last measured speed. One that never ran is taken to be slow."""
    pieces: cython.size_t = most_pieces(crew, task)
    speed: cython.size_t = atomic_load(cython.address(task.function.picoseconds_per_thread), IN_ORDER)
    if speed and _threads(task) < WORTH_SHARING_PS * MAX_PIECES // speed:
        pieces = min(pieces, _threads(task) * speed // WORTH_SHARING_PS + 1)
    return pieces


@cython.cdivision(True)
def cut(task: cython.pointer[Task], pieces: cython.pointer[Piece]) -> cython.pointer[Piece]:
    """Write the task's pieces, and return the place after them."""
    index: cython.size_t
    each: cython.size_t = task.units // task.pieces
    spare: cython.size_t = task.units % task.pieces
    for index in range(task.pieces):
        pieces[index].task = task
        pieces[index].first = index * each + min(index, spare)
        pieces[index].end = pieces[index].first + each + (index < spare)
    task.unfinished = task.pieces
    end: cython.pointer[Piece] = pieces + task.pieces
    return end


def run_alone(tasks: cython.pointer[Task], count: cython.size_t) -> cython.int:
    index: cython.size_t
    for index in range(count):
        task: cython.pointer[Task] = tasks + index
        status: cython.int = task.function.body(task.slots, task.geometry, 0, task.units)
        if status:
            return status
    return 0


def run_task(crew: cython.pointer[Crew], task: cython.pointer[Task]) -> cython.int:
    if task.units == 1 or (task.grain and count_shares(crew, task) < 2):
        return run_alone(task, 1)
    return _run_in_shares(crew, task) if task.grain else _run_in_pieces(crew, task)


@cython.cdivision(True)
def count_shares(crew: cython.pointer[Crew], task: cython.pointer[Task]) -> cython.size_t:
    count: cython.size_t = min(task.units // task.grain, crew.size, cython.cast(cython.size_t, MAX_SHARES))
    return count


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
@cython.cdivision(True)
def _run_in_shares(crew: cython.pointer[Crew], task: cython.pointer[Task]) -> cython.int:
    job = cython.declare(Job)
    shares = cython.declare(Share[MAX_SHARES])
    index: cython.size_t
    job.move, job.shares, job.share_count = task, shares, count_shares(crew, task)
    for index in range(job.share_count):
        shares[index].cursor = task.units * index // job.share_count
        shares[index].end = task.units * (index + 1) // job.share_count
    return _lead(crew, cython.address(job))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _run_in_pieces(crew: cython.pointer[Crew], task: cython.pointer[Task]) -> cython.int:
    job = cython.declare(Job)
    pieces = cython.declare(Piece[MAX_PIECES])
    task.pieces = count_pieces(crew, task)
    cut(task, pieces)
    if task.pieces == 1:
        return _run_timed(pieces)
    job.pieces, job.piece_count = pieces, task.pieces
    return run_shared(crew, cython.address(job))


def wake_crew(crew: cython.pointer[Crew]) -> None:
    """Get the helpers that sleep ready for a job that is about to come."""
    if atomic_load(cython.address(crew.offers.wake_at), IN_ORDER) != FOREVER:
        counter_advance(cython.address(crew.offers))


def run_shared(crew: cython.pointer[Crew], job: cython.pointer[Job]) -> cython.int:
    """Run a job of pieces."""
    job.move = cython.NULL
    return _lead(crew, job)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _lead(crew: cython.pointer[Crew], job: cython.pointer[Job]) -> cython.int:
    offered: cython.bint = False
    share: cython.size_t = 0
    job.cursor = job.status = 0
    while True:
        # While the crew helps another stream, this thread goes on alone and asks again.
        if not offered and atomic_replace(cython.address(crew.job), 0, cython.cast(cython.size_t, job)):
            offered = True
            while crew.started + 1 < crew.size and start_thread(_help, crew):
                crew.started += 1
            atomic_swap(cython.address(crew.leaders_core), sched_getcpu(), IN_ORDER)
            counter_advance(cython.address(crew.offers))
        if not _run_next(job, 0, cython.address(share)):
            break
    if offered:
        atomic_swap(cython.address(crew.job), CLOSING, IN_ORDER)
        _await_zero(cython.address(crew.visitors))
        atomic_swap(cython.address(crew.job), 0, IN_ORDER)
    status: cython.int = job.status
    return status


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _help(argument: cython.p_void) -> cython.p_void:
    crew: cython.pointer[Crew] = cython.cast(cython.pointer[Crew], argument)
    number: cython.size_t = atomic_add(cython.address(crew.numbered), 1, IN_ORDER)
    seen: cython.size_t = 0
    while True:
        counter_await(cython.address(crew.offers), seen + 1, FOREVER)
        seen = counter_value(cython.address(crew.offers))
        leave_core(atomic_load(cython.address(crew.leaders_core), IN_ORDER))
        if atomic_load(cython.address(crew.job), IN_ORDER) <= CLOSING:
            continue
        atomic_add(cython.address(crew.visitors), 1, IN_ORDER)
        job: cython.size_t = atomic_load(cython.address(crew.job), IN_ORDER)
        share: cython.size_t = 0
        while job > CLOSING and _run_next(
            cython.cast(cython.pointer[Job], job), number, cython.address(share)
        ):
            pass
        atomic_add(cython.address(crew.visitors), -1, IN_ORDER)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
@cython.cdivision(True)
def _run_next(
    job: cython.pointer[Job], thread: cython.size_t, passed: cython.pointer[cython.size_t]
) -> cython.bint:
    """Do some of the job, and say whether there was any. `passed` counts the shares that were found empty."""
    task: cython.pointer[Task] = job.move
    if task == cython.NULL:
        return _run_next_piece(job)
    step: cython.size_t = task.units // job.share_count // STEPS_PER_SHARE or 1
    while thread < job.share_count and passed[0] < job.share_count:
        share: cython.pointer[Share] = job.shares + (thread + passed[0]) % job.share_count
        # Reading first leaves the cache line of an empty share with every core.
        if atomic_load(cython.address(share.cursor), IN_ORDER) < share.end:
            first: cython.size_t = atomic_add(cython.address(share.cursor), step, IN_ORDER) - step
            if first < share.end:
                task.function.body(task.slots, task.geometry, first, min(first + step, share.end))
                return True
        passed[0] += 1
    return False


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _run_next_piece(job: cython.pointer[Job]) -> cython.bint:
    index: cython.size_t = atomic_add(cython.address(job.cursor), 1, IN_ORDER) - 1
    if index >= job.piece_count:
        return False
    piece: cython.pointer[Piece] = job.pieces + index
    task: cython.pointer[Task] = piece.task
    for index in range(task.dependency_count):
        _await_zero(cython.address(task.dependencies[index].unfinished))
    if not atomic_load(cython.address(job.status), IN_ORDER):
        status: cython.int = _run_timed(piece)
        if status:
            atomic_replace(cython.address(job.status), 0, status)
    atomic_add(cython.address(task.unfinished), -1, IN_ORDER)
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
@cython.cdivision(True)
def _run_timed(piece: cython.pointer[Piece]) -> cython.int:
    """Run a piece. A task's first one measures its function's speed."""
    task: cython.pointer[Task] = piece.task
    start: cython.size_t = now() if piece.first == 0 else 0
    status: cython.int = task.function.body(task.slots, task.geometry, piece.first, piece.end)
    if start:
        threads: cython.size_t = piece.end * task.geometry[3] * task.geometry[4] * task.geometry[5]
        spent: cython.size_t = now() - start
        speed: cython.size_t = spent * 1000 // threads + 1
        task.nanoseconds = spent * task.pieces
        known: cython.pointer[cython.size_t] = cython.address(task.function.picoseconds_per_thread)
        # A slow run fades slowly, since one kernel may be given large and small work in turn.
        atomic_swap(known, max(speed, atomic_load(known, IN_ORDER) // 8 * 7), IN_ORDER)
    return status


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _await_zero(count: cython.pointer[cython.size_t]) -> cython.void:
    """Wait for pieces that other threads are running. A yield would cost a whole time slice."""
    start: cython.size_t = now() if atomic_load(count, IN_ORDER) else 0
    while atomic_load(count, IN_ORDER):
        if now() - start > PIECE_SPIN_NANOSECONDS:
            usleep(50)
