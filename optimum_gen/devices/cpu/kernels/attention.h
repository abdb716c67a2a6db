// Attention for any number of queries, over a cache in slots or in pages.
//
// Each span gives a query a part: its own softmax, not yet divided. Parts are joined in the order of their positions,
// at once or, where threads share a query's spans, by `JoinParts`. What is hidden adds exact zeros, or is not read.
#pragma once
#include "span.h"

constexpr float HIDDEN = -1e8f;  // and anything lower

// A part is the weighted values in whole panels, then these two.
struct Tally {
    float sum, best;
};

struct Parts {
    const float* sinks;  // [heads] or null: a logit that joins each head's softmax
    float* output;       // [rows, width, heads, size]
    float* kept;         // [rows, width, heads, spans, stride], if threads share a query's spans
    Int heads, size, spans, stride;

    Tally& tally(float* part) const { return *(Tally*)(part + round_up(size, PANEL)); }

    void start(float* whole, Int head) const {
        std::fill_n(whole, round_up(size, PANEL), 0.f);
        tally(whole) = sinks ? Tally{1, sinks[head]} : Tally{0, -FLT_MAX};
    }

    APART void join(float* whole, float* part) const {
        Tally &all = tally(whole), one = tally(part);
        if (one.sum == 0) return;
        Floats lesser = exponential(splat(-std::abs(one.best - all.best)));
        Floats keep = one.best > all.best ? lesser : splat(1), share = one.best > all.best ? splat(1) : lesser;
        for (Int d = 0; d < size; d += LANES) store(whole + d, fma(load(part + d), share, load(whole + d) * keep));
        all = {fma(splat(one.sum), share, all.sum * keep)[0], std::max(all.best, one.best)};
    }

    void finish(float* whole, Int query) const {
        float factor = tally(whole).sum == 0 ? 0 : 1 / tally(whole).sum;
        for (Int d = 0; d < size; d += LANES) store(output + query * size + d, load(whole + d) * factor, size - d);
    }
};

struct Cached {
    const char* data;
    Int page_bytes, head_bytes, position_bytes;
};

struct Attend {
    Parts parts;
    const float* query;    // [rows, width, heads, key_size]
    const float* mask;     // [rows, mask_heads, width, prefix], additive. Without it, token t sees positions 0 to t
    const Int* table;      // [rows, prefix / page_size]. Without it, each row has the page of its number
    const Int* positions;  // [rows, width] or null. Nothing after a token's own is read
    Cached keys, values;
    Int pages, page_size, kv_heads, rows, width, mask_heads, prefix, key_size, is_bfloat16, rounds, task_tokens;
    double scale, cap;  // scores stay within `cap`, unless it is 0

    static constexpr Int PASS = 24;  // queries whose scores exist at once

    Int end(Int token) const { return positions ? positions[token] + 1 : mask ? prefix : std::min(token % width + 1, prefix); }

    const float* bias(Int token, Int head) const {
        return mask + ((token / width * mask_heads + (mask_heads > 1 ? head : 0)) * width + token % width) * prefix;
    }

    // What any head of `token` sees of the span at `start`, counted from there.
    Range seen(Int token, Int start) const {
        Int stop = std::min(end(token) - start, SPAN);
        Range range = {mask || stop <= 0 ? SPAN : 0, mask || stop <= 0 ? 0 : stop};
        for (Int head = 0; mask && head < mask_heads; head++) {
            const float* own = bias(token, head) + start;
            Int from = 0, to = stop;
            while (to >= LANES && own[to - 1] <= HIDDEN && largest(load(own + to - LANES)) <= HIDDEN) to -= LANES;
            while (to > 0 && own[to - 1] <= HIDDEN) to--;
            while (from < to && own[from] <= HIDDEN) from++;
            if (from < to) range = {std::min(range.first, from), std::max(range.stop, to)};
        }
        return range;
    }

    static Range united(const Range* ranges, Int count) {
        Range all = {SPAN, 0};
        for (Int n = 0; n < count; n++) all = {std::min(all.first, ranges[n].first), std::max(all.stop, ranges[n].stop)};
        return all;
    }

    static Range in_panels(Range range) { return {range.first / PANEL * PANEL, round_up(range.stop, PANEL)}; }

    void run(Team& team) const {
        if (table && !team.checks(table, rows * (prefix / page_size), pages)) return;
        if (positions && !team.checks(positions, rows * width, prefix)) return;
        !is_bfloat16 ? share<Float32>(team) : rounds ? share<RoundedHalves>(team) : share<WidenedHalves>(team);
    }

    template <typename Format>
    void share(Team& team) const;
};

// Some tokens of one row, with all the query heads of one KV head.
template <typename Format>
class Attending {
    using Input = typename Format::Input;
    using Item = typename Format::Weight;
    static constexpr Int PASS = Attend::PASS;

    struct Query {
        Int token, head, end;
        const float* bias;
    };

    const Attend& call;
    const Parts& parts = call.parts;
    const Int group = parts.heads / call.kv_heads, most = call.task_tokens * group;
    const Int query_size = round_up(call.key_size, PANEL), widest = std::max(call.key_size, parts.size);
    Scratch scratch{Span<Format>::bytes(call.key_size, parts.size) + widest * 4 + call.task_tokens * (Int)sizeof(Range) +
                    most * (query_size * 4 + (Int)sizeof(Query)) + (most + PASS) * parts.stride * 4};
    Span<Format> span{call.key_size, parts.size, scratch};
    Item* zeros = scratch.take<Item>(widest);
    Range* ranges = scratch.take<Range>(call.task_tokens);
    Query* queries = scratch.take<Query>(most);
    Input* features = scratch.take<Input>(most * query_size);
    float *wholes = scratch.take<float>(most * parts.stride), *mixed = scratch.take<float>(PASS * parts.stride);

  public:
    explicit Attending(const Attend& call) : call(call) { std::fill_n(zeros, widest, 0); }

    void run(Int first_token, Int tokens, Int kv_head, Range spans) {
        Int count = tokens * group;
        for (Int n = 0; n < count; n++) {
            Int token = first_token + n / group, head = kv_head * group + n % group, size = call.key_size;
            queries[n] = {token, head, call.end(token), call.mask ? call.bias(token, head) : nullptr};
            const float* from = call.query + number(n) * size;
            for (Int d = 0; d < size; d += LANES) store(features + n * query_size + d, Format::keep(load(from + d, size - d)));
            if (parts.kept) parts.tally(kept(n, spans.first)).sum = 0;
            else parts.start(wholes + n * parts.stride, head);
        }
        for (Int start = spans.first * SPAN; start < spans.stop * SPAN; start += SPAN) {
            for (Int t = 0; t < tokens; t++) ranges[t] = call.seen(first_token + t, start);
            if (Range range = Attend::united(ranges, tokens); range.first < range.stop) {
                locate(first_token / call.width, kv_head, start, range);
                span.lay_out(Attend::in_panels(range));
                for (Int first = 0; first < count; first += PASS) pass(first, std::min(PASS, count - first), start);
            }
        }
        for (Int n = 0; n < count && !parts.kept; n++) parts.finish(wholes + n * parts.stride, number(n));
    }

  private:
    Int number(Int n) const { return queries[n].token * parts.heads + queries[n].head; }
    float* kept(Int n, Int index) const { return parts.kept + (number(n) * parts.spans + index) * parts.stride; }

    void locate(Int row, Int kv_head, Int start, Range range) {
        Range padded = Attend::in_panels(range);
        for (Int s = padded.first; s < range.first; s++) span.keys[s] = span.values[s] = zeros;
        for (Int s = range.stop; s < padded.stop; s++) span.keys[s] = span.values[s] = zeros;
        for (Int s = range.first, size = call.page_size; s < range.stop;) {
            Int index = (start + s) / size, page = call.table ? call.table[row * (call.prefix / size) + index] : row;
            auto at = [&](Cached side) {
                return side.data + page * side.page_bytes + kv_head * side.head_bytes + (start + s - index * size) * side.position_bytes;
            };
            const char *key = at(call.keys), *value = at(call.values);
            for (Int stop = std::min(range.stop, (index + 1) * size - start); s < stop; s++) {
                span.keys[s] = (const Item*)key, span.values[s] = (const Item*)value;
                for (Int b = 0; b < call.key_size * (Int)sizeof(Item); b += LINE_BYTES) __builtin_prefetch(key + b, 0, 2);
                for (Int b = 0; b < parts.size * (Int)sizeof(Item); b += LINE_BYTES) __builtin_prefetch(value + b, 0, 2);
                key += call.keys.position_bytes, value += call.values.position_bytes;
            }
        }
    }

    void pass(Int first, Int count, Int start) {
        Range range = Attend::united(ranges + first / group, (first + count - 1) / group + 1 - first / group);
        if (range.first >= range.stop) return;
        range = Attend::in_panels(range);
        alignas(LINE_BYTES) float scores[PASS][SPAN];
        alignas(LINE_BYTES) Input weights[PASS][SPAN];
        const char* inputs[PASS];
        float bests[PASS];
        for (Int n = 0; n < count; n++) inputs[n] = (const char*)(features + (first + n) * query_size);
        span.score(inputs, count, range, scores[0]);
        for (Int n = 0; n < count; n++) bests[n] = apply_mask(queries[first + n], start, range, scores[n]);
        for (Int n = 0; n < count; n++) {
            Floats sum = {};
            for (Int s = range.first; s < range.stop; s += LANES) {
                Floats weight = exponential(load(scores[n] + s) - bests[n]);
                sum += weight, store(weights[n] + s, Format::keep(weight));
            }
            parts.tally(mixed + n * parts.stride) = {total(sum), bests[n]}, inputs[n] = (const char*)weights[n];
        }
        span.mix(inputs, count, range, mixed, parts.stride);
        for (Int n = 0; n < count; n++) {
            if (parts.kept) std::copy_n(mixed + n * parts.stride, parts.stride, kept(first + n, start / SPAN));
            else parts.join(wholes + (first + n) * parts.stride, mixed + n * parts.stride);
        }
    }

    // Returns the highest score.
    INLINE float apply_mask(Query query, Int start, Range range, float* scores) const {
        float cap = call.cap;
        Floats best = splat(-FLT_MAX), scale = splat(call.scale), never = splat(-INFINITY);
        for (Int s = range.first, left = query.end - start - s, inside = call.prefix - start; s < range.stop; s += LANES, left -= LANES) {
            Floats bias = query.bias ? load(query.bias + start + s, inside - s) : Floats{};
            if (left < LANES) bias = lane_numbers(EVERY_LANE) < (int32_t)left ? bias : never;
            Floats score = load(scores + s) * scale;
            if (cap) score = cap - 2 * cap / (exponential(score * (2 / cap)) + 1);  // cap * tanh(score / cap)
            score = bias <= HIDDEN ? never : score + bias;
            store(scores + s, score), best = larger(score, best);
        }
        return largest(best);
    }
};

template <typename Format>
void Attend::share(Team& team) const {
    Int longest = 0, blocks = divide_up(width, task_tokens);
    for (Int token = 0; token < rows * width; token++) longest = std::max(longest, end(token));
    Int spans = divide_up(longest, SPAN), cuts = parts.kept ? spans : 1;
    Attending<Format> attending(*this);
    team.each(rows * kv_heads * blocks * cuts, [&](Int task) {
        Int cut = task % cuts, first = task / cuts % blocks * task_tokens, head = task / cuts / blocks;
        Range own = parts.kept ? Range{cut, cut + 1} : Range{0, spans};
        attending.run(head / kv_heads * width + first, std::min(task_tokens, width - first), head % kv_heads, own);
    });
}

// Follows an `Attend` that kept its parts, and takes the same arguments.
struct JoinParts : Attend {
    void run(Team& team) const {
        float* whole = Scratch(parts.stride * sizeof(float)).take<float>(parts.stride);
        auto [first, stop] = team.share(rows * width);
        for (Int query = first * parts.heads; query < stop * parts.heads; query++) {
            parts.start(whole, query % parts.heads);
            for (Int index = 0; index < divide_up(end(query / parts.heads), SPAN); index++)
                parts.join(whole, parts.kept + (query * parts.spans + index) * parts.stride);
            parts.finish(whole, query);
        }
    }
};
