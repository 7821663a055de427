// Copies and casts.
#include "cast.cuh"
#include "elementwise.cuh"

struct Arguments {
    u64 saturate;
    Elementwise walk;
};

KERNEL convert(ARGUMENTS Arguments arguments) {
    const int to = arguments.walk.dst.type(), from = arguments.walk.src.type();
    const bool saturate = arguments.saturate;
    arguments.walk.run([=](Bits bits) { return cast(to, from, bits, saturate); });
}
