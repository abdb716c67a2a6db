// The threads that run a list of operations together. They stay awake from its first to its last.
#pragma once
#include <sched.h>
#include <unistd.h>

#include <atomic>
#include <vector>

#include "vectors.h"

constexpr Int MOST_THREADS = 256;

struct Range {
    Int first, stop;
};

// One of `parts` nearly equal runs of `count` items.
constexpr Range part(Int count, Int index, Int parts) { return {divide_up(count * index, parts), divide_up(count * (index + 1), parts)}; }

// What the threads share, each on a cache line of its own.
struct Meeting {
    struct alignas(LINE_BYTES) Counter {
        std::atomic<uint64_t> value;
    };
    Counter fault, arrivals[MOST_THREADS], tasks[MOST_THREADS];
};

class Team {
  public:
    const Int rank, size;
    Int operation = 0;      // counted from 1
    bool is_last = false;  // before the threads wait for each other

    Range upcoming = {};  // addresses of the weights that this thread will read next

    Team(Int rank, Int size, Meeting& meeting) : rank(rank), size(size), meeting(meeting) {}

    // A thread's part depends on `count` alone, so operations on the same rows need not wait for each other.
    Range share(Int count) const { return part(count, rank, size); }

    // Runs this thread's share from the front. Rather than wait, it then takes tasks from the back of the others'.
    template <typename Task>
    INLINE void each(Int count, Task task) {
        Range own = share(count);
        bool is_fixed = size == 1 || !is_last || count >> FIELD_BITS;
        if (!is_fixed) {
            Int middle = (own.first + own.stop) / 2;
            uint64_t left = (uint64_t)operation << 2 * FIELD_BITS | middle << FIELD_BITS | own.stop;
            meeting.tasks[rank].value.store(left, std::memory_order_relaxed), own.stop = middle;
        }
        for (Int helped = 0; helped < size; own = claim(helped)) {
            for (Int index = own.first; index < own.stop; index++) task(index);
            if (is_fixed) break;
        }
    }

    // A waiting thread fetches weights. Later it gives way, since the one that it waits for may need its core.
    void wait() {
        meeting.arrivals[rank].value.store(++meetings, std::memory_order_release);
        for (Int other = 0, turns = 0; other < size && !has_failed();) {
            if (meeting.arrivals[other].value.load(std::memory_order_acquire) >= meetings) other++;
            else if (upcoming.first < upcoming.stop) fetch_upcoming();
            else if (++turns < SPINS) relax();
            else if (turns < SPINS + YIELDS) sched_yield();
            else usleep(50);
        }
    }

    void fetch_upcoming() {
        for (Int stop = std::min(upcoming.first + 16 * LINE_BYTES, upcoming.stop); upcoming.first < stop; upcoming.first += LINE_BYTES)
            __builtin_prefetch((const char*)upcoming.first, 0, 2);
    }

    bool has_failed() const { return meeting.fault.value.load(std::memory_order_relaxed); }

    // Whether all `indices` are below `limit`. If not, the list ends here.
    bool checks(const Int* indices, Int count, Int limit) {
        for (Int n = 0; n < count; n++)
            if (indices[n] < 0 || indices[n] >= limit) return meeting.fault.value = operation, false;
        return true;
    }

  private:
    static constexpr Int SPINS = 1000, YIELDS = 1000, FIELD_BITS = 20, FIELD = (1 << FIELD_BITS) - 1;
    Meeting& meeting;
    uint64_t meetings = 0;

    // One word holds a thread's operation, and the first and the stop of the tasks that it has left.
    // It takes half of them, since an atomic operation waits for all of the thread's writes.
    APART Range claim(Int& helped) {
        for (; helped < size; helped++) {
            auto& tasks = meeting.tasks[(rank + helped) % size].value;
            for (uint64_t left = tasks; (Int)(left >> 2 * FIELD_BITS) == operation;) {
                Int first = left >> FIELD_BITS & FIELD, stop = left & FIELD, half = (stop - first + 1) / 2;
                if (!half) break;
                if (tasks.compare_exchange_weak(left, helped ? left - half : left + (half << FIELD_BITS)))
                    return helped ? Range{stop - half, stop} : Range{first, first + half};
            }
        }
        return {};
    }

    static void relax() {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#endif
    }
};

// This thread's working memory, which one operation at a time cuts into aligned pieces.
class Scratch {
  public:
    explicit Scratch(Int bytes) {
        static thread_local std::vector<char> memory;
        if ((Int)memory.size() < bytes + MOST_PIECES * LINE_BYTES) memory = std::vector<char>(bytes + MOST_PIECES * LINE_BYTES);
        next = (Int)memory.data();
    }

    template <typename Item>
    Item* take(Int count) {
        Int piece = round_up(next, LINE_BYTES);
        next = piece + count * sizeof(Item);
        return (Item*)piece;
    }

  private:
    static constexpr Int MOST_PIECES = 16;
    Int next;
};
