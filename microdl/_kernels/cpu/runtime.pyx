"""What every native kernel shares: the instruction set, the thread count and the one parallel loop."""

import operator
import os
from time import perf_counter

from cython.parallel cimport prange
from libc.stdint cimport int64_t, uint64_t

from microdl._kernels.cpu.pool cimport Block, keep_scratch, take_scratch

from microdl._kernels.cpu.machine import default_threads


cdef extern from "simd/machine.h" nogil:
    const bint HAS_OPENMP
    const uint64_t FLUSH_DENORMALS
    int count_instruction_sets()
    int count_bound_processors()
    int64_t count_up(int64_t* count, int64_t limit)
    uint64_t get_float_mode()
    void set_float_mode(uint64_t mode)


OPENMP = HAS_OPENMP
INSTRUCTION_SETS = ("baseline", "avx2", "avx512", "amx")[:count_instruction_sets()]  # those this CPU can run
MAX_THREADS = 1024  # OpenMP ends the process if it cannot start a thread, so refuse absurd counts

cdef Py_ssize_t APART = 128  # bytes, so that two threads never write to one line of the cache
cdef Py_ssize_t KEPT_SCRATCH = 4 << 20  # the most for each thread: more would not stay in its cache
cdef double TEAM_CYCLES = 30_000, THREAD_CYCLES = 5_000  # about what it costs to wake a team, and each thread in it
cdef int current_isa = 0
cdef int thread_count = 1
cdef bint serial_only = not HAS_OPENMP
cdef list log = None


cdef class Job:
    """Work cut into independent tasks. A subclass keeps its arguments in attributes and overrides `task`."""

    cdef void task(self, Py_ssize_t index, char* scratch) noexcept nogil:
        """Does one task. Any thread may get it, so its result must depend on `index` alone."""

    cdef int launch(self, Py_ssize_t tasks, int threads, Py_ssize_t scratch_bytes=0) except -1:
        """Runs every task without the GIL, lending each `scratch_bytes` of uninitialised, 64-byte aligned memory."""
        cdef Py_ssize_t thread, share = round_up(scratch_bytes, APART) + APART
        if tasks < 2 or serial_only:
            threads = 1
        cdef Block block = take_scratch(share * threads) if threads > 1 or scratch_bytes else None
        cdef char* memory = NULL  # for each thread: its scratch, then a count
        if block is not None:  # a thread's part starts where it did in the last job
            memory, share = block.data, block.size // threads // APART * APART
        if log is not None:
            return run_logged(self, tasks, threads, memory)
        with nogil:
            if threads == 1:
                run_alone(self, tasks, memory)
            else:
                for thread in range(threads):
                    count_of(memory, share, thread)[0] = 0
                for thread in prange(threads, num_threads=threads, schedule="static"):
                    run_thread(self, tasks, thread, threads, memory, share)
        if block is not None and share * threads <= KEPT_SCRATCH * thread_count:
            keep_scratch(block)
        return 0


cdef inline int64_t* count_of(char* memory, Py_ssize_t share, Py_ssize_t thread) noexcept nogil:
    """How many of a thread's own tasks have been taken."""
    return <int64_t*>(memory + share * (thread + 1) - APART // 2)


cdef void run_alone(Job job, Py_ssize_t tasks, char* scratch) noexcept nogil:
    cdef Py_ssize_t index
    for index in range(tasks):
        run_task(job, tasks - 1 - index if job.runs_backward else index, scratch)


cdef void run_thread(
    Job job, Py_ssize_t tasks, Py_ssize_t thread, int threads, char* memory, Py_ssize_t share
) noexcept nogil:
    """Does this thread's own run of the tasks, then helps the others with theirs.

    So from one op to the next a thread keeps to the same part of the batch, which its cache still holds.
    """
    cdef Py_ssize_t turn = 0, owner, first, count, taken
    while turn < threads:
        owner = (thread + turn) % threads
        first = tasks * owner // threads
        count = tasks * (owner + 1) // threads - first
        taken = count_up(count_of(memory, share, owner), count)
        if taken < count:
            run_task(job, first + (count - 1 - taken if job.runs_backward else taken), memory + share * thread)
        else:
            turn += 1


cdef inline void run_task(Job job, Py_ssize_t index, char* scratch) noexcept nogil:
    # Denormals can cost a hundred cycles each. The mode is restored because the thread is not ours alone.
    cdef uint64_t mode = get_float_mode()
    set_float_mode(mode | FLUSH_DENORMALS)
    if job.engage:
        job.engage(True)
    job.task(index, scratch)
    if job.engage:
        job.engage(False)
    set_float_mode(mode)


cdef void keep_denormals() noexcept nogil:
    """For the rest of this task."""
    set_float_mode(get_float_mode() & ~FLUSH_DENORMALS)


cdef int run_logged(Job job, Py_ssize_t tasks, int threads, char* scratch) except -1:
    times = [perf_counter()]
    for index in range(tasks):
        run_task(job, index, scratch)
        times.append(perf_counter())
    log.append((type(job).__name__, threads, times))
    return 0


def log_jobs(list entries):
    """Until it is given None: runs each job's tasks in turn, and notes its name, its threads and when each task ended.

    benchmarks/cores.py replays these on more cores than the machine has.
    """
    global log
    log = entries


cdef int isa() noexcept nogil:
    """The instruction set in use, as the tables of simd/dispatch.h take it."""
    return min(current_isa, 2)  # the matrix unit only adds to AVX-512


cpdef int threads_for(double cycles) noexcept nogil:
    """How many threads to give about `cycles` of work: one or all, as OpenMP restarts threads when a team grows."""
    return thread_count if cycles > TEAM_CYCLES + THREAD_CYCLES * thread_count else 1


def get_isa():
    return INSTRUCTION_SETS[current_isa]


def set_isa(name):
    global current_isa
    if name not in INSTRUCTION_SETS:
        raise ValueError(f"MICRODL_ISA must be one of {', '.join(INSTRUCTION_SETS)} on this CPU, got {name!r}")
    current_isa = INSTRUCTION_SETS.index(name)


def get_num_threads():
    return thread_count


def set_num_threads(count):
    global thread_count
    if not 1 <= operator.index(count) <= MAX_THREADS:
        raise RuntimeError(f"set_num_threads expects a positive integer of at most {MAX_THREADS}, got {count}")
    thread_count = 1 if serial_only else count


def _after_fork():
    # OpenMP's threads do not survive a fork, and a parallel loop in the child would wait for them for ever.
    global serial_only, thread_count
    serial_only, thread_count = True, 1


# The matrix unit's code has yet to run on one, so it must be asked for.
set_isa(os.environ.get("MICRODL_ISA", "").strip().lower() or INSTRUCTION_SETS[min(len(INSTRUCTION_SETS), 3) - 1])
set_num_threads(min(default_threads(count_bound_processors()), MAX_THREADS))
os.register_at_fork(after_in_child=_after_fork)
