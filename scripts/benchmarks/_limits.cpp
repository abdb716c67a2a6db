// Loops that do nothing but read memory, or nothing but multiply. _limits.py runs one on every core and times it.

#include <cstddef>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#ifdef __AVX512F__
constexpr int BYTES = 64, SUMS = 24;
#else
constexpr int BYTES = 32, SUMS = 12;
#endif
constexpr int LINE = 64;

typedef float Floats __attribute__((vector_size(BYTES)));
typedef long long Words __attribute__((vector_size(BYTES)));

// Reads `size` bytes as several streams at once, and asks for each line `ahead` bytes early unless that is 0.
template <int STREAMS>
static long long read_streams(const char* memory, size_t size, size_t ahead) {
    const size_t length = size / STREAMS;
    Words sums[STREAMS] = {};
    for (size_t at = 0; at < length; at += LINE) {
#pragma GCC unroll 8
        for (int stream = 0; stream < STREAMS; stream++) {
            const char* line = memory + stream * length + at;
            if (ahead) __builtin_prefetch(line + ahead);
            for (int part = 0; part < LINE; part += BYTES) sums[stream] ^= *(const Words*)(line + part);
        }
    }
    long long total = 0;
    for (const Words& sum : sums)
        for (int lane = 0; lane < BYTES / 8; lane++) total ^= sum[lane];
    return total;
}

// Runs `step` on independent sums, enough of them to hide its latency. Returns how many times it ran.
template <class Vector, class Step>
static double repeat(long rounds, Step step) {
    Vector sums[SUMS] = {}, factor = {};
    for (long round = 0; round < rounds; round++) {
#pragma GCC unroll 24
        for (Vector& sum : sums) {
            // The compiler must take both as unknown, and so can neither share a product nor drop it.
#ifdef __x86_64__
            asm volatile("" : "+v"(factor), "+v"(sum));
#else
            asm volatile("" : "+m"(factor), "+m"(sum));
#endif
            sum = step(sum, factor);
        }
    }
    return double(rounds) * SUMS;
}

extern "C" {

long long read_memory(const char* memory, size_t size, int streams, size_t ahead) {
    switch (streams) {
        case 1: return read_streams<1>(memory, size, ahead);
        case 2: return read_streams<2>(memory, size, ahead);
        case 4: return read_streams<4>(memory, size, ahead);
        default: return read_streams<8>(memory, size, ahead);
    }
}

// Each of these returns how many products it has summed. One is missing where the processor has no such instruction.

double multiply_float32(long rounds) {
    return BYTES / 4 * repeat<Floats>(rounds, [](Floats sum, Floats factor) { return sum + factor * factor; });
}

#ifdef __AVX512BF16__
double multiply_bfloat16(long rounds) {
    return BYTES / 2 * repeat<Floats>(rounds, [](Floats sum, Floats pairs) {
        return Floats(_mm512_dpbf16_ps(sum, __m512bh(pairs), __m512bh(pairs)));
    });
}
#endif

#ifdef __AVX2__
double multiply_int8(long rounds) {
    return BYTES * repeat<Words>(rounds, [](Words sum, Words bytes) {
#if defined(__AVX512VNNI__)
        return Words(_mm512_dpbusd_epi32(sum, bytes, bytes));
#elif defined(__AVX512F__)
        return Words(_mm512_add_epi32(sum, _mm512_madd_epi16(_mm512_maddubs_epi16(bytes, bytes), bytes)));
#else
        return Words(_mm256_add_epi32(sum, _mm256_madd_epi16(_mm256_maddubs_epi16(bytes, bytes), bytes)));
#endif
    });
}
#endif
}
