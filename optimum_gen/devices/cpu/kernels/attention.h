// Attention for any number of queries, over a cache in slots or in pages.
//
// A query's parts are joined at once or, where threads share its spans, by `JoinParts`.
// What is hidden adds exact zeros, or is not read.
#pragma once
#include "softmax.h"
#include "span.h"

constexpr float HIDDEN = -1e8f;  // and anything lower

struct Parts {
    const float* sinks;  // [heads] or null: a logit that joins each head's softmax
    float* output;       // [rows, width, heads, size]
    float* kept;         // [rows, width, heads, spans, stride], if threads share a query's spans
    Int heads, size, spans, stride;

    // A kept part is the weighted values in whole panels, then its sum and its best score.
    float* part(Int query, Int span) const { return kept + (query * spans + span) * stride; }
    float* tally(Int query, Int span) const { return part(query, span) + round_up(size, PANEL); }

    float first_sum() const { return sinks ? 1 : 0; }
    float first_best(Int head) const { return sinks ? std::max(sinks[head] * LOG2_E, -FLT_MAX) : -FLT_MAX; }

    // `whole(d)` gives the weighted values from feature d on.
    template <typename Whole>
    INLINE void finish(Int query, float sum, Whole whole) const {
        float factor = sum == 0 ? 0 : 1 / sum;
        for (Int d = 0; d < size; d += LANES) store(output + query * size + d, whole(d) * factor, size - d);
    }
};

struct Cached {
    const char* data;
    Int page_bytes, head_bytes, position_bytes;
};

// What a token sees of a span, counted from the span's start.
struct Seen {
    Range range;
    bool is_biased;  // the mask adds something within that range
};

struct Attend {
    Parts parts;
    const float* query;    // [rows, width, heads, key_size]
    const float* mask;     // [rows, mask_heads, width, prefix] or null, additive
    const Int* table;      // [rows, prefix / page_size]. Without it, each row has the page of its number
    const Int* positions;  // [rows, width] or null. Nothing after a token's own is read
    Cached keys, values;
    Int pages, page_size, kv_heads, rows, width, mask_heads, prefix, key_size, is_bfloat16, rounds, task_tokens;
    double scale, cap;  // scores stay within `cap`, unless it is 0

    // With neither positions nor a mask, token t sees positions 0 to t.
    Int end(Int token) const { return positions ? positions[token] + 1 : mask ? prefix : std::min(token % width + 1, prefix); }

    const float* bias(Int token, Int head) const {
        return mask + ((token / width * mask_heads + (mask_heads > 1 ? head : 0)) * width + token % width) * prefix;
    }

    // By any of the token's heads.
    Seen seen(Int token, Int start) const {
        Int stop = std::min(end(token) - start, SPAN);
        Seen seen = {{mask || stop <= 0 ? SPAN : 0, mask || stop <= 0 ? 0 : stop}, mask_heads > 1};
        for (Int head = 0; mask && head < mask_heads; head++) {
            const float* own = bias(token, head) + start;
            Int from = 0, to = stop;
            while (to >= LANES && own[to - 1] <= HIDDEN && largest(load(own + to - LANES)) <= HIDDEN) to -= LANES;
            while (to > 0 && own[to - 1] <= HIDDEN) to--;
            while (from + LANES <= to && own[from] <= HIDDEN && largest(load(own + from)) <= HIDDEN) from += LANES;
            while (from < to && own[from] <= HIDDEN) from++;
            if (from >= to) continue;
            Floats is_set = {};
            for (Int s = from; s < to; s += LANES) is_set = load(own + s, to - s) == 0 ? is_set : splat(1);
            seen = {united(seen.range, {from, to}), seen.is_biased || largest(is_set) > 0};
        }
        return seen;
    }

    static Range united(Range a, Range b) { return {std::min(a.first, b.first), std::max(a.stop, b.stop)}; }

    static Range united(const Seen* seen, Int count) {
        Range all = {SPAN, 0};
        for (Int n = 0; n < count; n++) all = united(all, seen[n].range);
        return all;
    }

    static Range in_panels(Range range) { return {range.first / PANEL * PANEL, round_up(range.stop, PANEL)}; }

    void run(Team& team) const {
        if (table && !team.checks(table, rows * (prefix / page_size), pages)) return;
        if (positions && !team.checks(positions, rows * width, prefix)) return;
#if defined(__AVX512BF16__)
        if (is_bfloat16 && rounds) return share<Plain<InHalves>>(team);
#endif
        is_bfloat16 ? share<Widened>(team) : share<Plain<InFloats>>(team);
    }

    template <typename Format>
    void share(Team& team) const;
};

// Some tokens of one row, with all the query heads of one KV head, and some of their spans.
struct AttentionTask {
    Int first_token, tokens, kv_head;
    Range spans;
};

template <typename Format>
class Attending {
    using Input = typename Format::Input;
    using Item = typename Format::Item;
    static constexpr Int PASS = 32, PASS_VECTORS = PASS / LANES;  // queries whose scores exist at once

    // One span of a task, and where its keys and values are.
    struct Visit {
        Int first_token = -1, kv_head, span;
        Seen* seen;
        Places places;
    };

    const Attend& call;
    const Parts& parts = call.parts;
    const Int group = parts.heads / call.kv_heads, most = round_up(call.task_tokens * group, PASS);
    const Int query_steps = round_up(call.key_size, std::max(LANES, Format::STEP)) / Format::STEP, widest = std::max(call.key_size, parts.size);
    const Int value_vectors = round_up(parts.size, PANEL) / LANES;
    Scratch scratch{Span<Format>::bytes(call.key_size, parts.size) + widest * 4 + 2 * call.task_tokens * (Int)sizeof(Seen) +
                    most * (query_steps * STEP_BYTES + 12) + (most + PASS) * value_vectors * VECTOR_BYTES};
    Span<Format> span{call.key_size, parts.size, scratch};
    Item* zeros = scratch.take<Item>(widest);
    int32_t* token_of = scratch.take<int32_t>(most);
    // These hold one pass after another, each laid out as Span has it.
    char* queries = scratch.take<char>(most * query_steps * STEP_BYTES);
    Floats* wholes = scratch.take<Floats>(most * value_vectors);
    Tallies* tallies = scratch.take<Tallies>(most / LANES);
    Floats* mixed = scratch.take<Floats>(PASS * value_vectors);
    Visit visits[2], *current = visits, *next = visits + 1;
    AttentionTask task;

  public:
    explicit Attending(const Attend& call) : call(call) {
        std::fill_n(zeros, widest, 0);
        for (Int token = 0; token < call.task_tokens; token++) std::fill_n(token_of + token * group, group, token);
        for (Visit& visit : visits) visit.seen = scratch.take<Seen>(call.task_tokens);
    }

    // `following` is the task that will probably come next, if it has any tokens.
    void run(const AttentionTask& own, const AttentionTask& following) {
        task = own;
        Int count = task.tokens * group;
        for (Int first = 0; first < count; first += PASS) start_pass(first, std::min(PASS, count - first));
        for (Int index = task.spans.first; index < task.spans.stop; index++) {
            std::swap(current, next);
            if (current->first_token != task.first_token || current->kv_head != task.kv_head || current->span != index)
                locate(*current, task, index);
            index + 1 < task.spans.stop ? locate(*next, task, index + 1) : locate(*next, following, following.spans.first);
            span.start(current->places, next->places, count <= PASS);
            for (Int first = 0; first < count; first += PASS) pass(first, std::min(PASS, count - first));
        }
        for (Int n = 0; n < count && !parts.kept; n++) {
            Int first = n / PASS * PASS, in_pass = std::min(PASS, count - first);
            auto whole = [&](Int d) { return wholes[first * value_vectors + place(n - first, in_pass, d)]; };
            if (n + 2 * group < count) fetch_to_write(parts.output + number(n + 2 * group) * parts.size, parts.size * sizeof(float));
            parts.finish(number(n), tallies[n / LANES].sum[n % LANES], whole);
        }
    }

  private:
    Int head(Int n) const { return task.kv_head * group + n - token_of[n] * group; }
    Int number(Int n) const { return (task.first_token + token_of[n]) * parts.heads + head(n); }

    // Of query n's vector at column `at`, among the sums of `count` queries.
    static INLINE Int place(Int n, Int count, size_t at) { return (at / PANEL * count + n) * PANEL_VECTORS + at % PANEL / LANES; }

    // Puts query n's `values` at column `at` of activations in steps.
    static INLINE void put(char* steps, Int n, Int count, size_t at, Floats values) {
        auto kept = Format::keep(values);
        char* to = steps + (at / Format::STEP * count + n) * STEP_BYTES + at % Format::STEP * sizeof(Input);
        UNROLLED for (int done = 0; done < (int)sizeof kept; done += STEP_BYTES)
            std::memcpy(to + done * count, (const char*)&kept + done, std::min<int>(sizeof kept, STEP_BYTES));
    }

    void start_pass(Int first, Int count) {
        for (Int n = first, size = call.key_size; n < first + count; n++) {
            const float* from = call.query + number(n) * size;
            if (n + 2 * group < task.tokens * group) fetch(from + 2 * parts.heads * size, size * sizeof(float));
            for (Int d = 0; d < round_up(size, Format::STEP); d += LANES)
                put(queries + first * query_steps * STEP_BYTES, n - first, count, d, load(from + d, size - d));
            if (n % LANES == 0) tallies[n / LANES] = {splat(parts.first_sum()), Floats{}};
            tallies[n / LANES].best[n % LANES] = parts.first_best(head(n));
            if (parts.kept) parts.tally(number(n), task.spans.first)[0] = 0;
        }
        clear(wholes + first * value_vectors, count * value_vectors);
    }

    void locate(Visit& visit, const AttentionTask& of, Int index) const {
        Int start = index * SPAN, row = of.first_token / call.width;
        for (Int t = 0; t < of.tokens; t++) visit.seen[t] = call.seen(of.first_token + t, start);
        visit.first_token = of.tokens ? of.first_token : -1, visit.kv_head = of.kv_head, visit.span = index;
        Places& places = visit.places;
        Range range = Attend::united(visit.seen, of.tokens);
        places.range = Attend::in_panels(range);
        if (range.first >= range.stop) return;
        auto fill_with_zeros = [&](Int first, Int stop) {
            for (const char** side : {places.keys, places.values}) Places::fill(side + first, (const char*)zeros, 0, stop - first);
        };
        fill_with_zeros(places.range.first, range.first);
        const Int size = call.page_size, *table = call.table ? call.table + row * (call.prefix / size) : nullptr;
        for (Int s = range.first, listed = (start + s) / size; s < range.stop; listed++) {
            Int page = table ? table[listed] : row, stop = std::min(range.stop, (listed + 1) * size - start);
            auto fill = [&](const char** to, const Cached& side) {
                const char* head = side.data + page * side.page_bytes + of.kv_head * side.head_bytes;
                Places::fill(to + s, head + (start + s - listed * size) * side.position_bytes, side.position_bytes, stop - s);
            };
            fill(places.keys, call.keys), fill(places.values, call.values);
            s = stop;
        }
        fill_with_zeros(range.stop, places.range.stop);
    }

    APART void pass(Int first, Int count) {
        Range range = Attend::united(current->seen + token_of[first], token_of[first + count - 1] + 1 - token_of[first]);
        if (range.first >= range.stop) return;
        range = Attend::in_panels(range);
        Floats scores[PASS * SPAN / LANES];
        alignas(LINE_BYTES) char weights[PASS * SPAN * sizeof(Input)];
        Tallies own[PASS_VECTORS];
        span.score(queries + first * query_steps * STEP_BYTES, count, range, scores);
        for (Int n = 0; n < count; n++) apply_mask(first + n, range, count, scores + n * PANEL_VECTORS);
        for (Int n = 0; n < count; n += LANES)
            own[n / LANES] = count == PASS && range.stop - range.first == SPAN  // the usual sizes get code of their own
                                 ? weigh(scores + n * PANEL_VECTORS, LANES, PASS, {0, SPAN}, weights + n * STEP_BYTES)
                                 : weigh(scores + n * PANEL_VECTORS, std::min<Int>(LANES, count - n), count, range, weights + n * STEP_BYTES);
        span.mix(weights, count, range, mixed);
        parts.kept ? keep(first, count, own) : join(first, count, own);
    }

    // The scores stay unscaled, so that the many which a mask leaves alone need no work here.
    INLINE void apply_mask(Int n, Range range, Int count, Floats* scores) const {
        const Seen seen = current->seen[token_of[n]];
        if (!seen.is_biased && !call.cap && seen.range.first <= range.first && seen.range.stop >= range.stop) return;
        Int start = current->span * SPAN;
        const float* biases = seen.is_biased ? call.bias(task.first_token + token_of[n], head(n)) + start : nullptr;
        const float cap = call.cap / call.scale, unscale = 1 / call.scale;
        for (Int s = range.first; s < range.stop; s += LANES) {
            Floats score = scores[place(0, count, s)];
            if (cap) score = cap - 2 * cap / (exponential(score * (2 / cap)) + 1);  // cap * tanh(score / cap)
            if (biases) {
                Floats bias = load(biases + s, call.prefix - start - s);
                score = bias <= HIDDEN ? splat(-INFINITY) : fma(bias, splat(unscale), score);
            }
            Words offsets = (Words)(lane_numbers(EVERY_LANE) + int32_t(s - seen.range.first));
            scores[place(0, count, s)] = offsets < (uint32_t)std::max<Int>(seen.range.stop - seen.range.first, 0) ? score : splat(-INFINITY);
        }
    }

    // The softmax of `some` of a pass's `count` queries.
    INLINE Tallies weigh(const Floats* scores, Int some, Int count, Range range, char* weights) const {
        const Floats scale = splat(call.scale * LOG2_E);
        Floats each[LANES];
        clear(each + some, LANES - some);
        for (Int n = 0; n < some; n++) {
            Floats best = splat(-INFINITY);
            _Pragma("GCC unroll 4") for (Int s = range.first; s < range.stop; s += PANEL)
                UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) best = larger(scores[place(n, count, s) + v], best);
            each[n] = best;
        }
        Floats bests = larger(reduce_each(each, [](Floats a, Floats b) INLINED { return larger(a, b); }) * scale, splat(-FLT_MAX));
        alignas(LINE_BYTES) float lowering[LANES];
        store(lowering, -bests);
        for (Int n = 0; n < some; n++) {
            Floats sum = {}, lower = splat(lowering[n]);
            _Pragma("GCC unroll 4") for (Int s = range.first; s < range.stop; s += PANEL)
                UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
                    Floats weight = power_of_two<sizeof(Input) == 4>(fma(scores[place(n, count, s) + v], scale, lower));
                    sum += weight, put(weights, n, count, s + v * LANES, weight);
                }
            each[n] = sum;
        }
        return {reduce_each(each, [](Floats a, Floats b) INLINED { return a + b; }), bests};
    }

    INLINE void join(Int first, Int count, const Tallies* own) {
        Floats* whole = wholes + first * value_vectors;
        for (Int done = 0; done < count; done += LANES) {
            Tallies::Shares shares = tallies[(first + done) / LANES].join(own[done / LANES]);
            for (Int n = done; n < std::min(done + LANES, count); n++) {
                if (own[done / LANES].sum[n - done] == 0) continue;
                float keep = shares.keep[n - done], add = shares.add[n - done];
                for (Int at = n * PANEL_VECTORS; at < count * value_vectors; at += count * PANEL_VECTORS)
                    UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) whole[at + v] = joined(whole[at + v], mixed[at + v], keep, add);
            }
        }
    }

    void keep(Int first, Int count, const Tallies* own) const {
        for (Int n = 0; n < count; n++) {
            float *part = parts.part(number(first + n), current->span), *tally = parts.tally(number(first + n), current->span);
            for (Int d = 0; d < parts.size; d += LANES) store(part + d, mixed[place(n, count, d)]);
            tally[0] = own[n / LANES].sum[n % LANES], tally[1] = own[n / LANES].best[n % LANES];
        }
    }
};

template <typename Format>
void Attend::share(Team& team) const {
    Int longest = 0, blocks = divide_up(width, task_tokens);
    for (Int token = 0; token < rows * width && parts.kept; token++) longest = std::max(longest, end(token));
    Int cuts = parts.kept ? divide_up(longest, SPAN) : 1, count = rows * kv_heads * blocks * cuts;
    auto task = [&](Int number) -> AttentionTask {
        if (number >= count) return {};
        // In the order of the tokens, so that a thread gets those whose queries it has just made.
        Int cut = number % cuts, kv_head = number / cuts % kv_heads, block = number / cuts / kv_heads, first = block % blocks * task_tokens;
        Int first_token = block / blocks * width + first, tokens = std::min(task_tokens, width - first), stop = 0;
        for (Int t = 0; t < tokens; t++) stop = std::max(stop, end(first_token + t));
        return {first_token, tokens, kv_head, parts.kept ? Range{cut, cut + 1} : Range{0, divide_up(stop, SPAN)}};
    };
    Attending<Format> attending(*this);
    team.each(count, [&](Int number) { attending.run(task(number), task(number + 1)); });
}

// Follows an `Attend` that kept its parts, and takes the same arguments.
struct JoinParts : Attend {
    void run(Team& team) const {
        Int vectors = divide_up(parts.size, LANES);
        Floats* whole = Scratch(vectors * VECTOR_BYTES).take<Floats>(vectors);
        auto [first, stop] = team.share(rows * width);
        for (Int query = first * parts.heads; query < stop * parts.heads; query++) {
            Tallies all = {splat(parts.first_sum()), splat(parts.first_best(query % parts.heads))};
            clear(whole, vectors);
            for (Int span = 0; span < divide_up(end(query / parts.heads), SPAN); span++) {
                const float *part = parts.part(query, span), *tally = parts.tally(query, span);
                if (tally[0] == 0) continue;
                Tallies::Shares shares = all.join({splat(tally[0]), splat(tally[1])});
                for (Int v = 0; v < vectors; v++) whole[v] = joined(whole[v], load(part + v * LANES), shares.keep[0], shares.add[0]);
            }
            parts.finish(query, all.sum[0], [&](Int d) { return whole[d / LANES]; });
        }
    }
};
