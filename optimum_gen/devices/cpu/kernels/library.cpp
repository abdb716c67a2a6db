// The tuned CPU path. With no torch headers it builds in seconds.
// A row's sums are taken in one order whatever the other rows are, so batching cannot change them.
#include <omp.h>

#include "adapters.h"
#include "attention.h"
#include "pick.h"
#include "elements.h"
#include "product.h"
#include "recurrence.h"
#include "rows.h"

// The entries of a list lie end to end. After each come its arguments: the fields of its struct, of 8 bytes each.
struct Entry {
    void (*operation)(const void*, Team&);
    Int bytes, waits;  // whether all threads must first finish what came before
};

#define EXPORTED extern "C" __attribute__((visibility("default")))
#define OPERATION(name, Type)                                                                  \
    EXPORTED void name(const void* arguments, Team& team) { ((const Type*)arguments)->run(team); } \
    EXPORTED const Int name##_bytes = sizeof(Type);

OPERATION(prepare, Prepare)
OPERATION(multiply_matrix, Multiply)
OPERATION(attend, Attend)
OPERATION(join_parts, JoinParts)
OPERATION(advance_states, AdvanceStates)
OPERATION(convolve, Convolve)
OPERATION(add_adapters, AddAdapters)
OPERATION(add, Pairwise<false>)
OPERATION(multiply, Pairwise<true>)
OPERATION(activate, Activate)
OPERATION(narrow_rows, Narrow)
OPERATION(weighted_sum, WeightedSum)
OPERATION(rms_norm, RmsNorm)
OPERATION(rotate, Rotate)
OPERATION(highest, Highest)
OPERATION(copy_rows, CopyRows)
OPERATION(put_rows, PutRows)
OPERATION(elementwise, Elementwise)
OPERATION(pick, Pick)
OPERATION(likeliest_allowed, LikeliestAllowed)
OPERATION(describe, Describe)
OPERATION(penalize, Penalize)
#if defined(__AVX512BF16__)
OPERATION(compact, Compact)
#endif

static const char* next_product(const char* at, const char* stop) {
    while (at < stop && ((const Entry*)at)->operation != multiply_matrix) at += ((const Entry*)at)->bytes;
    return at;
}

// Returns 0, or the number of the operation that was given an index outside its tensor.
EXPORTED Int run(const char* list, Int bytes, Int threads) {
    Meeting meeting;
    threads = std::min(threads, MOST_THREADS);
    meeting.fault.value = 0;
    for (Int rank = 0; rank < threads; rank++) meeting.arrivals[rank].value = meeting.tasks[rank].value = 0;
    auto work = [&](Team team) {
        for (const char *at = list, *product = nullptr; at < list + bytes;) {
            const Entry& entry = *(const Entry*)at;
            if (product < at) {
                product = next_product(at, list + bytes);
                team.upcoming = product < list + bytes ? ((const Multiply*)(product + sizeof(Entry)))->first_weights(team) : Range{};
                team.fetch_upcoming();
            }
            if (entry.waits && team.size > 1) team.wait();
            if (team.has_failed()) break;
            at += entry.bytes;
            team.operation++, team.is_last = at == list + bytes || ((const Entry*)at)->waits;
            entry.operation(&entry + 1, team);
        }
    };
    if (threads == 1) {
        work(Team(0, 1, meeting));
    } else {
        // OpenMP's threads are torch's too, so the two never compete for a core.
#pragma omp parallel num_threads(threads)
        work(Team(omp_get_thread_num(), omp_get_num_threads(), meeting));
    }
    return meeting.fault.value;
}
