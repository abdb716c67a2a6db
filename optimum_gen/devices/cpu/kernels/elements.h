// torch's elementwise operations on small tensors of any strides, with the very bits that torch gives.
#pragma once
#include "team.h"

constexpr int AXES = 4;

enum Type : Int { FLOAT, HALF, LONG, BOOL };
enum Function : Int { COPY, ABS, ADD, SUBTRACT, TIMES, MAXIMUM, LESS, GREATER, AT_LEAST, EQUAL, WHERE };

struct Strided {
    char* data;
    Type type;
    Int strides[AXES];  // in bytes

    // Calls `visit` with the item at `index`, and those after it on the last axis.
    template <typename Visit>
    INLINE void along(const Int (&index)[AXES], Int count, Visit visit) const {
        char* at = data;
        for (int axis = 0; axis < AXES; axis++) at += index[axis] * strides[axis];
        auto each = [&, stride = strides[AXES - 1]](auto item) {
            for (Int n = 0; n < count; n++) visit(n, *(decltype(item)*)(at + n * stride));
        };
        type == FLOAT ? each(float()) : type == HALF ? each(Half()) : type == LONG ? each(Int()) : each(bool());
    }
};

// The inputs are converted to one type, in which the function is computed. The output is never bfloat16.
struct Elementwise {
    Function function;
    Int is_whole, input_count, sizes[AXES];
    Strided output, inputs[3];

    static constexpr Int RUN = 128;

    void run(Team& team) const {
        if (team.rank == 0) is_whole ? compute<Int>() : compute<float>();
    }

    template <typename Number>
    void compute() const {
        Number values[3][RUN], *a = values[0], *b = values[1], *c = values[2];
        for (Int row = 0; row < sizes[0] * sizes[1] * sizes[2]; row++)
            for (Int first = 0; first < sizes[3]; first += RUN) {
                Int index[] = {row / sizes[2] / sizes[1], row / sizes[2] % sizes[1], row % sizes[2], first};
                Int count = std::min(RUN, sizes[3] - first);
                for (Int input = 0; input < input_count; input++)
                    inputs[input].along(index, count, [to = values[input]](Int n, auto item) { to[n] = wide(item); });
                auto set = [&](auto result) {
                    for (Int n = 0; n < count; n++) a[n] = result(n);
                };
                switch (function) {
                    case COPY: break;
                    case ABS: set([&](Int n) { return std::abs(a[n]); }); break;
                    case ADD: set([&](Int n) { return a[n] + b[n]; }); break;
                    case SUBTRACT: set([&](Int n) { return a[n] - b[n]; }); break;
                    case TIMES: set([&](Int n) { return a[n] * b[n]; }); break;
                    case MAXIMUM: set([&](Int n) { return a[n] > b[n] || a[n] != a[n] ? a[n] : b[n]; }); break;
                    case LESS: set([&](Int n) { return a[n] < b[n]; }); break;
                    case GREATER: set([&](Int n) { return a[n] > b[n]; }); break;
                    case AT_LEAST: set([&](Int n) { return a[n] >= b[n]; }); break;
                    case EQUAL: set([&](Int n) { return a[n] == b[n]; }); break;
                    case WHERE: set([&](Int n) { return a[n] ? b[n] : c[n]; }); break;
                }
                output.along(index, count, [&](Int n, auto& item) { item = a[n]; });
            }
    }

    template <typename Item>
    static Item wide(Item item) { return item; }
    static float wide(Half item) {
        uint32_t bits = (uint32_t)item << 16;
        return load<float>(&bits);
    }
};
