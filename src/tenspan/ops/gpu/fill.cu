// Sets every element to the same bits. Nothing uses the source, so its loads are compiled away.
#include "elementwise.cuh"

struct Arguments {
    Bits pattern;
    Elementwise walk;
};

KERNEL fill(ARGUMENTS Arguments arguments) {
    Bits pattern = arguments.pattern;
    if (arguments.walk.dst.is_packed()) pattern.low &= 0xF;
    arguments.walk.run([=](Bits) { return pattern; });
}
