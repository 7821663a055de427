// The modulus of a complex number.
#include "formats.cuh"

// Not CUDA's hypot, which can be two units off in the last place, so that |3 + 4i| <= 5 need not
// hold. Scaling by a power of two keeps the squares in range and changes no digit.
INLINE double modulus(Complex z) {
    const double larger = fmax(fabs(z.real), fabs(z.imaginary));
    if (isinf(larger)) return larger;
    const double scale = larger > 0x1p300 ? 0x1p-600 : larger < 0x1p-300 ? 0x1p600 : 1;
    const double unscale = larger > 0x1p300 ? 0x1p600 : larger < 0x1p-300 ? 0x1p-600 : 1;
    const double x = z.real * scale, y = z.imaginary * scale;
    return sqrt(x * x + y * y) * unscale;
}
