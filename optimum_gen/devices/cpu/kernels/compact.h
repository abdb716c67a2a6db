// bfloat16 weights in 12 bits, with nothing lost. Decoding waits for memory, and this leaves a quarter less to read.
//
// Nearly all of a panel's exponents lie among the 16 from its `base`, so four bits tell them. Four rows of words make a
// run. In a short run three rows keep their places, and the fourth is spread over the bits that those no longer need.
// A run with any other exponent stays whole. A panel begins with its base and a bit for each run that does.
#pragma once
#include "staging.h"

#if defined(__AVX512BF16__)
constexpr int RUN_ROWS = 4, RUN_BYTES = RUN_ROWS * WORD_ROW, STEP_RUNS = STEP_WORDS / RUN_ROWS;
constexpr int WINDOW = 16, EXPONENTS = 256;

constexpr uint32_t in_both(uint32_t half) { return half * 0x10001; }
constexpr Int head_bytes(Int runs) { return round_up(4 + divide_up(runs, 8), LINE_BYTES); }

struct CompactPanel {
    static INLINE void shorten(Words (&rows)[RUN_ROWS], uint32_t base) {
        for (Words& row : rows) row -= base;
        Words last = rows[3];
        rows[0] |= (last & in_both(0x000F)) << 11, rows[1] |= (last & in_both(0x00F0)) << 7;
        rows[2] |= (last & in_both(0x0700)) << 3 | (last & in_both(0x8000)) >> 1;
    }

    static INLINE void restore(Words (&rows)[RUN_ROWS], uint32_t base) {
        rows[3] = (rows[0] >> 11 & in_both(0x000F)) | (rows[1] >> 7 & in_both(0x00F0)) | (rows[2] >> 3 & in_both(0x0700)) |
                  (rows[2] << 1 & in_both(0x8000));
        UNROLLED for (int k = 0; k < 3; k++) rows[k] &= in_both(0x87FF);
        UNROLLED for (Words& row : rows) row += base;
    }

    // Its sums have the bits that the plain panel would give.
    static APART void multiply(const Matrix& matrix, const char* panel, const Staged& staged, Floats* all_sums) {
        Int runs = matrix.panel_bytes / RUN_BYTES;
        uint32_t base = load<uint32_t>(panel);
        with_sums(staged.rows, all_sums, [&](Int rows, Floats* sums) INLINED {
            const char *at = panel + head_bytes(runs), *inputs = staged.inputs;
            for (Int run = 0; run < runs; run += STEP_RUNS, inputs += rows * STEP_BYTES) {
                Words words[STEP_RUNS][PANEL_VECTORS][RUN_ROWS];
                UNROLLED for (int n = 0; n < STEP_RUNS; n++) read_run(at, panel[4 + (run >> 3)] >> ((run & 7) + n) & 1, base, words[n]);
                auto weight = [&](int word, int v) INLINED { return words[word / RUN_ROWS][v][word % RUN_ROWS]; };
                multiply_step<InHalves>(weight, inputs, rows, sums);
            }
        });
    }

    static INLINE void read_run(const char*& at, bool is_whole, uint32_t base, Words (&words)[PANEL_VECTORS][RUN_ROWS]) {
        fetch_ahead<3 * WORD_ROW>(at);
        UNROLLED for (int n = 0; n < 3 * PANEL_VECTORS; n++) words[n % PANEL_VECTORS][n / PANEL_VECTORS] = load<Words>(at + n * VECTOR_BYTES);
        at += 3 * WORD_ROW;
        if (__builtin_expect(is_whole, 0)) {
            fetch_ahead<WORD_ROW>(at);
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) words[v][3] = load<Words>(at + v * VECTOR_BYTES);
            at += WORD_ROW;
        } else {
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) restore(words[v], base);
        }
    }
};

// Appends `panels` plain ones to `packed`, from `starts[0]` on, and notes where each ends in the next of `starts`.
struct Compact {
    const char* plain;
    char* packed;
    Int* starts;
    Int panels, runs, room;

    void run(Team& team) const {
        if (team.rank || !team.checks(starts, 1, room - panels * (head_bytes(runs) + runs * RUN_BYTES) + 1)) return;
        Range* bases = Scratch(runs * sizeof(Range)).take<Range>(runs);
        for (Int panel = 0; panel < panels; panel++) {
            const char* from = plain + panel * runs * RUN_BYTES;
            for (Int run = 0; run < runs; run++) bases[run] = fitting_bases(from + run * RUN_BYTES);
            starts[panel + 1] = write(from, bases, packed + starts[panel]) - packed;
        }
    }

    static Range fitting_bases(const char* run) {
        Floats highest = {}, lowest = splat(EXPONENTS);
        for (Int at = 0; at < RUN_BYTES; at += sizeof(Halves)) {
            Floats exponents = to_floats((Ints)(extend(load<Halves>(run + at)) >> 7 & 0xFF));
            highest = larger(highest, exponents), lowest = smaller(lowest, exponents);
        }
        return {std::max<Int>(largest(highest) - WINDOW + 1, 0), Int(1 - largest(-lowest))};
    }

    char* write(const char* from, const Range* bases, char* head) const {
        Int fitted[EXPONENTS] = {};
        for (Int run = 0; run < runs; run++)
            for (Int base = bases[run].first; base < bases[run].stop; base++) fitted[base]++;
        Int best = std::max_element(fitted, fitted + EXPONENTS) - fitted;
        char* to = std::fill_n(head, head_bytes(runs), 0);
        store(head, in_both(best << 7));
        for (Int run = 0; run < runs; run++, from += RUN_BYTES) {
            bool is_whole = best < bases[run].first || best >= bases[run].stop;
            head[4 + run / 8] |= is_whole << run % 8;
            for (Int at = 0; at < WORD_ROW; at += VECTOR_BYTES) {
                Words rows[RUN_ROWS];
                for (int k = 0; k < RUN_ROWS; k++) rows[k] = load<Words>(from + k * WORD_ROW + at);
                if (!is_whole) CompactPanel::shorten(rows, in_both(best << 7));
                for (int k = 0; k < 3 + is_whole; k++) store(to + k * WORD_ROW + at, rows[k]);
            }
            to += (3 + is_whole) * WORD_ROW;
        }
        return to;
    }
};
#endif
