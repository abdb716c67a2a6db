// The tuned CPU path. Activations are float32; weights are bfloat16 or float32.
// Compiler vector types keep it portable, and with no torch headers it builds in seconds.
// A row's sums are taken in one order whatever the other rows are, so batching cannot change them.
#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

using Int = int64_t;

#if defined(__AVX512F__)
constexpr int LANES = 16, TILE_ROWS = 12;  // a tile's sums fill most of the vector registers
#elif defined(__AVX__)
constexpr int LANES = 8, TILE_ROWS = 6;
#else
constexpr int LANES = 4, TILE_ROWS = 6;
#endif
constexpr int PANEL = 2 * LANES;      // output features that are stored side by side
constexpr Int PARALLEL_WORK = 32768;  // below this many operations, waking threads costs more than it saves

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(2), may_alias));

static inline Floats load(const float* from) { return *(const Floats*)from; }
static inline void store(float* to, Floats value) { *(Floats*)to = value; }

static inline float total(Floats value) {
    typedef float Four __attribute__((vector_size(16)));
    Four parts[LANES / 4];
    std::memcpy(parts, &value, sizeof value);
    for (int part = 1; part < LANES / 4; part++) parts[0] += parts[part];
    return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

// exp(x) to float32 precision, written so that loops over it vectorize.
static inline float exponential(float x) {
    float clamped = x < -87.f ? -87.f : x > 88.f ? 88.f : x;
    float power = (clamped * 1.44269504f + 12582912.f) - 12582912.f;  // adding 1.5 * 2^23 rounds to a whole number
    float r = clamped - power * 0.693359375f + power * 2.12194440e-4f;
    float series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r / 5040.f))))));
    int32_t bits = ((int32_t)power + 127) << 23;
    float scale;
    std::memcpy(&scale, &bits, 4);
    return x < -87.f ? 0.f : series * scale;
}

// One input feature of a panel. A word holds two bfloat16 weights, which a shift and a mask widen.
static inline void widen(const uint16_t* from, Floats& low, Floats& high) {
    Words words = *(const Words*)from;
    low = (Floats)(words << 16), high = (Floats)(words & 0xFFFF0000u);
}
static inline void widen(const float* from, Floats& low, Floats& high) { low = load(from), high = load(from + LANES); }

template <typename Weight>
struct Product {
    const float* input;
    const Weight* weight;  // [panels, inputs, PANEL]
    const float* bias;
    float* output;
    Int inputs, outputs;

    // ROWS rows times PANELS panels, with every sum in a register. Meanwhile it fetches `pace` bytes a feature from `ahead`.
    template <int ROWS, int PANELS>
    void tile(Int row, Int panel, const char*& ahead, Int pace) const {
        Floats sums[ROWS][PANELS][2] = {};
        const float* x = input + row * inputs;
        const Weight* w = weight + panel * inputs * PANEL;
        const char* next = ahead;
        ahead += inputs * pace;
        for (Int k = 0; k < inputs; k++, next += pace) {
            if (PANELS == 1) __builtin_prefetch(next);
#pragma GCC unroll 4
            for (int p = 0; p < PANELS; p++) {
                const Weight* from = w + (p * inputs + k) * PANEL;
                if (PANELS > 1) __builtin_prefetch(from + 24 * PANEL);  // few rows wait on memory alone: stay close
                Floats low, high;
                widen(from, low, high);
#pragma GCC unroll 12
                for (int r = 0; r < ROWS; r++) {
                    sums[r][p][0] += x[r * inputs + k] * low;
                    sums[r][p][1] += x[r * inputs + k] * high;
                }
            }
        }
        float results[ROWS][PANELS * PANEL];
#pragma GCC unroll 12
        for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 8
            for (int half = 0; half < 2 * PANELS; half++) store(results[r] + half * LANES, sums[r][half / 2][half % 2]);
        Int first = panel * PANEL, count = std::min<Int>(PANELS * PANEL, outputs - first);
        for (int r = 0; r < ROWS; r++)
            for (Int n = 0; n < count; n++) output[(row + r) * outputs + first + n] = results[r][n] + (bias ? bias[first + n] : 0.f);
    }

    // Two panels: together while there are registers for it, which hides the latency of few rows.
    template <int ROWS = TILE_ROWS>
    void panel_pair(Int rows, Int row, Int panel, const char*& ahead, Int pace) const {
        if constexpr (ROWS > 1)
            if (rows < ROWS) return panel_pair<ROWS - 1>(rows, row, panel, ahead, pace);
        if constexpr (2 * ROWS < TILE_ROWS)
            tile<ROWS, 2>(row, panel, ahead, pace);
        else
            tile<ROWS, 1>(row, panel, ahead, pace / 2), tile<ROWS, 1>(row, panel + 1, ahead, pace / 2);
    }

    void run(Int rows, Int threads) const {
        Int pairs = (outputs + 2 * PANEL - 1) / (2 * PANEL);
        Int block = std::max<Int>(1, 49152 / inputs / TILE_ROWS) * TILE_ROWS;  // rows that stay in the L2 cache
#pragma omp parallel num_threads(threads) if (rows * inputs * outputs > PARALLEL_WORK)
        for (Int start = 0; start < rows; start += block) {
            Int count = std::min(block, rows - start), tiles = (count + TILE_ROWS - 1) / TILE_ROWS;
#pragma omp for schedule(static) nowait
            for (Int pair = 0; pair < pairs; pair++) {
                // The next pair streams in evenly while this one is used, so that memory and arithmetic overlap.
                const char* ahead = (const char*)(weight + (pair + 1) * 2 * PANEL * inputs);
                Int pace = (2 * PANEL * sizeof(Weight) + tiles - 1) / tiles;
                for (Int t = 0; t < tiles; t++) {
                    Int from = count * t / tiles, to = count * (t + 1) / tiles;
                    panel_pair(to - from, start + from, 2 * pair, ahead, pace);
                }
            }
        }
    }
};

static inline float dot(const float* a, const float* b, Int size) {
    Floats sums = {};
    Int d = 0;
    for (; d + LANES <= size; d += LANES) sums += load(a + d) * load(b + d);
    float sum = total(sums);
    for (; d < size; d++) sum += a[d] * b[d];
    return sum;
}

constexpr Int SPAN = 256;  // positions in one task of attention. Fixed, so that neither pages nor batches reorder a sum

// Up to SPAN positions of one KV head, whose keys and values lie at `places`.
struct Stretch {
    const float *keys, *values;
    const Int* places;
    Int count, size;
    float scale;

    // Each head's sum of weights * values, WIDTH vectors of features at a time.
    template <int HEADS, int WIDTH>
    Int mix(const float (*weights)[SPAN], float* parts, Int d) const {
        for (; d + WIDTH * LANES <= size; d += WIDTH * LANES) {
            Floats sums[HEADS][WIDTH] = {};
            for (Int s = 0; s < count; s++)
#pragma GCC unroll 4
                for (int v = 0; v < WIDTH; v++)
#pragma GCC unroll 3
                    for (int h = 0; h < HEADS; h++) sums[h][v] += weights[h][s] * load(values + places[s] + d + v * LANES);
#pragma GCC unroll 12
            for (int n = 0; n < HEADS * WIDTH; n++) store(parts + n / WIDTH * (size + 2) + d + n % WIDTH * LANES, sums[n / WIDTH][n % WIDTH]);
        }
        return d;
    }

    // HEADS queries share each load, so arithmetic and memory overlap. Their biases lie `bias_stride` apart.
    // Each leaves a part: `size` weighted sums, then the sum of the weights, then the highest score.
    template <int HEADS>
    void attend(const float* queries, const float* bias, Int bias_stride, float* parts) const {
        float scores[HEADS][SPAN];
        Int s = 0;
        for (; size % LANES == 0 && s + 4 <= count; s += 4) {  // four keys at a time, whose sums do not wait for each other
            Floats sums[HEADS][4] = {};
            for (Int d = 0; d < size; d += LANES)
#pragma GCC unroll 4
                for (int n = 0; n < 4; n++) {
                    if (d % 16 == 0) {
                        __builtin_prefetch(keys + places[std::min(s + n + 12, count - 1)] + d);
                        __builtin_prefetch(values + places[s + n] + d, 0, 2);
                    }
#pragma GCC unroll 3
                    for (int h = 0; h < HEADS; h++) sums[h][n] += load(queries + h * size + d) * load(keys + places[s + n] + d);
                }
#pragma GCC unroll 12
            for (int n = 0; n < 4 * HEADS; n++) scores[n / 4][s + n % 4] = total(sums[n / 4][n % 4]);
        }
        for (int h = 0; h < HEADS; h++) {
            float *own = scores[h], best = -INFINITY, sum = 0;
            for (Int rest = s; rest < count; rest++) own[rest] = dot(queries + h * size, keys + places[rest], size);
#pragma omp simd reduction(max : best)
            for (Int n = 0; n < count; n++) {
                own[n] = own[n] * scale + bias[h * bias_stride + n];
                best = own[n] > best ? own[n] : best;
            }
            best = std::max(best, -FLT_MAX);  // a span that is all -inf gets weights of 0, not NaN
#pragma omp simd reduction(+ : sum)
            for (Int n = 0; n < count; n++) sum += own[n] = exponential(own[n] - best);
            parts[h * (size + 2) + size] = sum, parts[h * (size + 2) + size + 1] = best;
        }
        for (Int d = mix<HEADS, 1>(scores, parts, mix<HEADS, 4>(scores, parts, 0)); d < size; d++)
            for (int h = 0; h < HEADS; h++) {
                float mixed = 0;
                for (Int n = 0; n < count; n++) mixed += scores[h][n] * values[places[n] + d];
                parts[h * (size + 2) + d] = mixed;
            }
    }
};

// Joins the `count` parts of one query, which lie `stride` apart.
static void merge_spans(const float* parts, Int count, Int stride, Int size, float* output) {
    float best = -INFINITY, sum = 0;
    for (Int n = 0; n < count; n++) best = std::max(best, parts[n * stride + size + 1]);
    std::fill(output, output + size, 0.f);
    for (const float* part = parts; part < parts + count * stride; part += stride) {
        float share = exponential(part[size + 1] - best);
        sum += share * part[size];
        for (Int d = 0; d < size; d++) output[d] += share * part[d];
    }
    for (Int d = 0; d < size; d++) output[d] /= sum;
}

// Weights in their plain order, one or a vector at a time.
static inline float widened(float weight) { return weight; }
static inline float widened(uint16_t weight) {
    uint32_t bits = (uint32_t)weight << 16;
    float value;
    std::memcpy(&value, &bits, 4);
    return value;
}
static inline Floats load(const uint16_t* from) {
    typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
#if defined(__AVX2__)  // GCC 12 makes four shuffles of the conversion below
    Words words;
    asm("vpmovzxwd %1, %0" : "=v"(words) : "m"(*(const Halves*)from));
#else
    Words words = __builtin_convertvector(*(const Halves*)from, Words);
#endif
    return (Floats)(words << 16);
}

// y += x @ down.T @ up for one token, RANKS ranks at a time while there are that many. The next ones are fetched meanwhile.
template <int RANKS, typename Weight>
static void add_ranks(const float* x, const Weight* down, const Weight* up, float* y, Int ranks, Int inputs, Int outputs) {
    for (; ranks >= RANKS; ranks -= RANKS, down += RANKS * inputs, up += RANKS * outputs) {
        Floats sums[RANKS] = {};
        Int d = 0, n = 0;
        for (; d + LANES <= inputs; d += LANES)
#pragma GCC unroll 4
            for (int k = 0; k < RANKS; k++) {
                __builtin_prefetch(down + RANKS * (inputs + d) + k * LANES);
                sums[k] += load(x + d) * load(down + k * inputs + d);
            }
        float low[RANKS];
        for (int k = 0; k < RANKS; k++) {
            low[k] = total(sums[k]);
            for (Int rest = d; rest < inputs; rest++) low[k] += x[rest] * widened(down[k * inputs + rest]);
        }
        for (; n + LANES <= outputs; n += LANES) {
            Floats sum = load(y + n);
#pragma GCC unroll 4
            for (int k = 0; k < RANKS; k++) {
                __builtin_prefetch(up + RANKS * (outputs + n) + k * LANES);
                sum += low[k] * load(up + k * outputs + n);
            }
            store(y + n, sum);
        }
        for (; n < outputs; n++)
            for (int k = 0; k < RANKS; k++) y[n] += low[k] * widened(up[k * outputs + n]);
    }
    if constexpr (RANKS > 1) add_ranks<1>(x, down, up, y, ranks, inputs, outputs);
}

static bool all_below(const Int* indices, Int count, Int limit) {
    return std::all_of(indices, indices + count, [=](Int index) { return 0 <= index && index < limit; });
}

extern "C" {

Int panel_width() { return PANEL; }

void linear(const float* input, const void* weight, const float* bias, float* output, Int rows, Int inputs, Int outputs,
            Int is_bfloat16, Int threads) {
    if (is_bfloat16)
        Product<uint16_t>{input, (const uint16_t*)weight, bias, output, inputs, outputs}.run(rows, threads);
    else
        Product<float>{input, (const float*)weight, bias, output, inputs, outputs}.run(rows, threads);
}

// Adds each row's own adapter to output [rows, width, outputs], and reads no other. down is [ranks, inputs] and up is
// [ranks, outputs]. A row's ranks are looked up in `owners`, which is sorted, so no number in `chosen` leads outside them.
void add_adapters(const float* input, const void* down, const void* up, const Int* owners, const Int* chosen, float* output,
                  Int rows, Int width, Int ranks, Int inputs, Int outputs, Int is_bfloat16, Int threads) {
    std::vector<std::array<Int, 3>> jobs;
    for (Int row = 0; row < rows; row++)
        if (auto [first, stop] = std::equal_range(owners, owners + ranks, chosen[row]); first < stop)
            jobs.push_back({first - owners, stop - first, row});
    std::sort(jobs.begin(), jobs.end());  // the rows of one adapter go to one thread, which fetches it once
    Int tasks = jobs.size() * width;
#pragma omp parallel for schedule(static) num_threads(threads) if (tasks > 1 && tasks * ranks * inputs > PARALLEL_WORK)
    for (Int task = 0; task < tasks; task++) {
        auto [first, count, row] = jobs[task / width];
        const float* x = input + (row * width + task % width) * inputs;
        float* y = output + (row * width + task % width) * outputs;
        if (is_bfloat16)
            add_ranks<4>(x, (const uint16_t*)down + first * inputs, (const uint16_t*)up + first * outputs, y, count, inputs, outputs);
        else
            add_ranks<4>(x, (const float*)down + first * inputs, (const float*)up + first * outputs, y, count, inputs, outputs);
    }
}

void rms_norm(const float* input, const float* weight, float* output, Int rows, Int size, double eps, Int threads) {
#pragma omp parallel for num_threads(threads) if (rows * size > PARALLEL_WORK)
    for (Int row = 0; row < rows; row++) {
        const float* x = input + row * size;
        float scale = 1 / std::sqrt(dot(x, x, size) / size + (float)eps);
        for (Int d = 0; d < size; d++) output[row * size + d] = x[d] * scale * weight[d];
    }
}

// Turns the two halves of each head. input is [tokens, heads, size]; cos and sin are [tokens, size].
void rotate(const float* input, const float* cos, const float* sin, float* __restrict output, Int tokens, Int heads, Int size,
            Int threads) {
#pragma omp parallel for num_threads(threads) if (tokens * heads * size > PARALLEL_WORK)
    for (Int head = 0; head < tokens * heads; head++) {
        const float *x = input + head * size, *c = cos + head / heads * size, *s = sin + head / heads * size;
        for (Int d = 0, half = size / 2; d < half; d++) {
            output[head * size + d] = x[d] * c[d] - x[d + half] * s[d];
            output[head * size + d + half] = x[d + half] * c[d] + x[d] * s[d];
        }
    }
}

// query and output are [rows, width, heads, size]; mask is [rows, mask_heads, width, prefix].
// keys and values are [pages, kv_heads, page_size, size], with `stride` numbers from one head to the next.
// table is [rows, prefix / page_size] and positions [rows, width]. Without them, each row has the page of its number.
// Returns 1, having done nothing, if a page or a position lies outside its tensor.
int attend(const float* query, const float* mask, float* output, const float* keys, const float* values, const Int* table,
           const Int* positions, Int pages, Int kv_heads, Int page_size, Int stride, Int rows, Int width, Int heads,
           Int mask_heads, Int prefix, Int size, double scale, Int threads) {
    Int per_row = prefix / page_size, group = heads / kv_heads, tokens = rows * width, attended = 0;
    if (table && !(all_below(table, rows * per_row, pages) && all_below(positions, tokens, per_row * page_size))) return 1;
    auto bias = [=](Int token, Int head) {
        return mask + ((token / width * mask_heads + head % mask_heads) * width + token % width) * prefix;
    };
    struct Span { Int token, first, stop; };
    std::vector<Span> spans;
    std::vector<Int> first_span(tokens + 1);
    for (Int token = 0; token < tokens; token++) {
        // Skip what every head's mask hides at either end: padding and what has left a window cost nothing.
        Int end = positions ? positions[token] + 1 : prefix, first = end - 1, stop = 1;
        for (Int head = 0; head < mask_heads; head++) {
            const float* hidden = bias(token, head);
            Int from = 0, to = end;
            while (to > stop && hidden[to - 1] <= -1e8f) to--;
            while (from < first && hidden[from] <= -1e8f) from++;
            first = from, stop = to;
        }
        first = std::min(first, stop - 1);
        for (Int s = first; s < stop; s += SPAN) spans.push_back({token, s, std::min(s + SPAN, stop)});
        first_span[token + 1] = spans.size(), attended += stop - first;
    }
    Int per_span = heads * (size + 2), tasks = spans.size() * kv_heads;
    std::vector<float> parts(spans.size() * per_span);
#pragma omp parallel num_threads(threads) if (attended * heads * size > PARALLEL_WORK)
    {
#pragma omp for schedule(dynamic)
        for (Int task = 0; task < tasks; task++) {
            auto [token, first, stop] = spans[task / kv_heads];
            Int row = token / width, kv_head = task % kv_heads, places[SPAN];
            for (Int s = first, index = first / page_size; s < stop; index++) {
                Int start = ((table ? table[row * per_row + index] : row) * kv_heads + kv_head) * stride;
                for (; s < std::min(stop, (index + 1) * page_size); s++) places[s - first] = start + (s - index * page_size) * size;
            }
            Stretch stretch{keys, values, places, stop - first, size, (float)scale};
            for (Int head = kv_head * group, last = head + group, count; head < last; head += count) {
                count = last - head == 4 ? 2 : std::min<Int>(last - head, 3);
                auto together = count == 3 ? &Stretch::attend<3> : count == 2 ? &Stretch::attend<2> : &Stretch::attend<1>;
                (stretch.*together)(query + (token * heads + head) * size, bias(token, head) + first,
                                    mask_heads > 1 ? width * prefix : 0, &parts[task / kv_heads * per_span + head * (size + 2)]);
            }
        }
#pragma omp for schedule(static)
        for (Int task = 0; task < tokens * heads; task++) {
            Int first = first_span[task / heads], count = first_span[task / heads + 1] - first;
            merge_spans(&parts[first * per_span + task % heads * (size + 2)], count, per_span, size, output + task * size);
        }
    }
    return 0;
}

// What a tape runs in place of torch's own small operations, whose dispatch costs more than their arithmetic.

void add(const float* a, const float* b, float* output, Int size) {
    for (Int i = 0; i < size; i++) output[i] = a[i] + b[i];
}

void multiply(const float* a, const float* b, float* output, Int size) {
    for (Int i = 0; i < size; i++) output[i] = a[i] * b[i];
}

void silu(const float* input, float* output, Int size) {
#pragma omp simd
    for (Int i = 0; i < size; i++) output[i] = input[i] / (1 + exponential(-input[i]));
}

// The first highest of each row. What it gives for a row with a NaN is some index of that row.
void argmax(const float* input, Int* output, Int rows, Int size) {
    for (Int row = 0; row < rows; row++, input += size) {
        float best = -INFINITY;
#pragma omp simd reduction(max : best)
        for (Int i = 0; i < size; i++) best = input[i] > best ? input[i] : best;
        int first = size - 1;
#pragma omp simd reduction(min : first)
        for (int i = 0; i < (int)size; i++) first = std::min(first, input[i] == best ? i : (int)size - 1);
        output[row] = first;
    }
}

// Returns 1, having copied nothing, if an index lies outside the target.
int copy_rows(float* target, const Int* index, const float* source, Int target_rows, Int rows, Int size) {
    if (!all_below(index, rows, target_rows)) return 1;
    for (Int row = 0; row < rows; row++) std::memcpy(target + index[row] * size, source + row * size, size * sizeof(float));
    return 0;
}
}
