// Vectors as wide as the instruction set has. Compiler vector types keep all but a few lines portable.
#pragma once
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))  // for a lambda
#define APART __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16")

using Int = int64_t;
using Half = uint16_t;  // a bfloat16

#if defined(__AVX512F__)
constexpr int LANES = 16;
#define X86(name) _mm512_##name
#elif defined(__AVX2__)
constexpr int LANES = 8;
#define X86(name) _mm256_##name
#else
constexpr int LANES = 4;
#endif
constexpr int VECTOR_BYTES = 4 * LANES, LINE_BYTES = 64;

typedef float Floats __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t Ints __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t Words __attribute__((vector_size(VECTOR_BYTES)));
typedef Half Halves __attribute__((vector_size(VECTOR_BYTES / 2)));

constexpr Int divide_up(Int count, Int unit) { return (count + unit - 1) / unit; }
constexpr Int round_up(Int count, Int unit) { return divide_up(count, unit) * unit; }

template <typename Vector = Floats>
INLINE Vector load(const void* from) {
    Vector value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <typename Vector>
INLINE void store(void* to, Vector value) { std::memcpy(to, &value, sizeof value); }

template <typename Vector>
APART Vector load_end(const void* from, Int bytes) {
    Vector value = {};
    if (bytes > 0) std::memcpy(&value, from, bytes);
    return value;
}

// For the end of a row of which only `count` items are left. A load gives zeros beyond them.
template <typename Vector = Floats, typename Item>
INLINE Vector load(const Item* from, Int count) {
    Int bytes = count * (Int)sizeof(Item);
    return __builtin_expect(bytes >= (Int)sizeof(Vector), 1) ? load<Vector>(from) : load_end<Vector>(from, bytes);
}

template <typename Vector>
APART void store_end(void* to, Vector value, Int bytes) {
    if (bytes > 0) std::memcpy(to, &value, bytes);
}

template <typename Vector, typename Item>
INLINE void store(Item* to, Vector value, Int count) {
    Int bytes = count * (Int)sizeof(Item);
    __builtin_expect(bytes >= (Int)sizeof(Vector), 1) ? store(to, value) : store_end(to, value, bytes);
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Ints splat_word(const void* from) { return load<int32_t>(from) + Ints{}; }
INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }

// `larger` and `smaller` give b, if either is NaN.
// `fma` is a * b + c. It is spelled out, since a compiler may fuse one copy of a loop and not another.
// `pinned` has a value computed at that point. GCC would otherwise finish one sum before it starts the next.
#if defined(__AVX2__)
INLINE Floats larger(Floats a, Floats b) { return X86(max_ps)(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return X86(min_ps)(a, b); }
INLINE Floats fma(Floats a, Floats b, Floats c) { return X86(fmadd_ps)(a, b, c); }
template <typename Vector>
INLINE Vector pinned(Vector value) {
    asm volatile("" : "+v"(value));
    return value;
}
#else
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats pinned(Floats value) { return value; }
#endif

// A compiler would call memset, which takes longer to start than these few stores do.
INLINE void clear(Floats* vectors, Int count) {
    for (Int n = 0; n < count; n++) vectors[n] = pinned(Floats{});
}

// For what lies in memory or in another core's cache. Asked for together, its lines arrive side by side.
INLINE void fetch(const void* from, Int bytes) {
    for (Int at = 0; at < bytes; at += LINE_BYTES) __builtin_prefetch((const char*)from + at);
}

INLINE void fetch_to_write(void* to, Int bytes) {
#if defined(__AVX2__)
    for (Int at = 0; at < bytes; at += LINE_BYTES) asm volatile("prefetchw (%0)" : : "r"((char*)to + at));
#else
    for (Int at = 0; at < bytes; at += LINE_BYTES) __builtin_prefetch((char*)to + at, 1);
#endif
}

INLINE Words extend(Halves halves) {
#if defined(__AVX512F__)  // GCC makes four shuffles of the portable line
    return (Words)_mm512_cvtepu16_epi32((__m256i)halves);
#elif defined(__AVX2__)
    return (Words)_mm256_cvtepu16_epi32((__m128i)halves);
#else
    return __builtin_convertvector(halves, Words);
#endif
}

INLINE Floats widen(Halves halves) { return (Floats)(extend(halves) << 16); }
INLINE Floats load_wide(const float* from, Int count) { return load(from, count); }
INLINE Floats load_wide(const Half* from, Int count) { return widen(load<Halves>(from, count)); }

// Signed ones.
INLINE Ints load_bytes(const char* from) {
#if defined(__AVX512F__)
    return (Ints)_mm512_cvtepi8_epi32(load<__m128i>(from));
#elif defined(__AVX2__)
    return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<Int>(from)));
#else
    typedef int8_t Small __attribute__((vector_size(LANES)));
    return __builtin_convertvector(load<Small>(from), Ints);
#endif
}

// To the nearest bfloat16, as torch rounds.
INLINE Halves narrow(Floats value) {
    Words bits = (Words)value, rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector(value == value ? rounded : Words{} + 0x7FC0, Halves);
}

constexpr auto EVERY_LANE = std::make_integer_sequence<int, LANES>();

template <int... LANE>
INLINE Ints lane_numbers(std::integer_sequence<int, LANE...>) { return Ints{LANE...}; }

// Of the runs of RUN lanes, the first or SECOND of each pair: one from `a`, then one from `b`.
template <int RUN, bool SECOND, int... LANE>
INLINE Floats alternate(Floats a, Floats b, std::integer_sequence<int, LANE...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, (LANE + (LANE & RUN ? LANES - RUN : 0) + SECOND * RUN)...);
#else
    return __builtin_shuffle(a, b, Ints{(LANE + (LANE & RUN ? LANES - RUN : 0) + SECOND * RUN)...});
#endif
}

template <int RUN = LANES / 2>
INLINE void transpose(Floats (&rows)[LANES]) {
    UNROLLED for (int row = 0; row < LANES; row++) {
        if (row & RUN) continue;
        Floats a = rows[row], b = rows[row | RUN];
        rows[row] = alternate<RUN, false>(a, b, EVERY_LANE), rows[row | RUN] = alternate<RUN, true>(a, b, EVERY_LANE);
    }
    if constexpr (RUN > 1) transpose<RUN / 2>(rows);
}

template <int RUN = LANES / 2, typename Join>
INLINE float reduce(Floats value, Join join) {
    value = join(value, alternate<RUN, true>(value, value, EVERY_LANE));
    if constexpr (RUN > 1) return reduce<RUN / 2>(value, join);
    return value[0];
}

// Lane n of the result is the reduction of `rows[n]`, with the bits that `reduce` gives.
template <int RUN = LANES / 2, typename Join>
INLINE Floats reduce_each(Floats (&rows)[LANES], Join join) {
    UNROLLED for (int row = 0; row < RUN; row++) {
        Floats a = rows[row], b = rows[row + RUN];
        rows[row] = join(alternate<RUN, false>(a, b, EVERY_LANE), alternate<RUN, true>(a, b, EVERY_LANE));
    }
    if constexpr (RUN > 1) return reduce_each<RUN / 2>(rows, join);
    return rows[0];
}

INLINE float total(Floats value) { return reduce(value, [](Floats a, Floats b) { return a + b; }); }
INLINE float largest(Floats value) { return reduce(value, [](Floats a, Floats b) { return larger(a, b); }); }

// exp(x) to float32 precision. It is exactly 0 far below zero, and keeps a NaN.
INLINE Floats exponential(Floats x) {
    constexpr float WHOLE = 12582912.f + 127;  // adding 1.5 * 2^23 rounds, and leaves the exponent in the low bits
    Floats clamped = smaller(splat(88.f), larger(splat(-88.f), x));
    Floats shifted = fma(clamped, splat(1.44269504f), splat(WHOLE)), power = shifted - WHOLE;
    Floats rest = fma(power, splat(2.12194440e-4f), fma(power, splat(-0.693359375f), clamped));
    Floats series = splat(1 / 5040.f);
    constexpr float TERMS[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1.f, 1.f};
    UNROLLED for (float term : TERMS) series = fma(series, rest, splat(term));
    return series * (Floats)((Words)shifted << 23);
}
