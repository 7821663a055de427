/* √x and 1 / √x, rounded once, without the CPU's slow divider. simple_powers.c includes this
   once for each width, having defined the names that its last lines remove. */

/* False if some element needs the divider after all. Needs fused operations. */
INLINE bool QUICK_ROOTS(reals *y, const reals *x, bool inverse) {
    const int width = 8 * sizeof(real), window = width == 32 ? 30 : 59;
    /* From 2⁻⁶⁴ to 2⁶⁴, a run of 128 exponents, nothing underflows. */
    words outside = {0};
    EACH_WAY(i) outside |= (words)x[i] - (words)SPLAT(reals, (real)0x1p-64);
    if (any_bit((u64v)(outside >> window))) return false;

    /* Each of Newton's steps doubles the bits, to 21 for float32 and to 42 for float64. */
    reals root[WAYS], error[WAYS];
    EACH_WAY(i) y[i] = ROUGH_INVERSE_ROOT(x[i]);
    for (int step = 0; step < width / 32; step++) {
        EACH_WAY(i) error[i] = FUSE(-(x[i] * y[i]), y[i], SPLAT(reals, (real)1));
        EACH_WAY(i) y[i] = FUSE(y[i] * (real)0.5, error[i], y[i]);
    }

    /* One more is taken from an almost exact residual, a little too short and a little too long.
       The exact result lies between the two, so if they round alike, it rounds that way too. */
    EACH_WAY(i) root[i] = x[i] * y[i];
    EACH_WAY(i) {
        if (inverse)
            error[i] = FUSE(FUSE(-x[i], y[i], root[i]), y[i],
                            FUSE(-root[i], y[i], SPLAT(reals, (real)1)));
        else
            error[i] = FUSE(-root[i], root[i], x[i]);
    }
    const real margin = width == 32 ? 0x1p-19 : 0x1p-38;
    words differ = {0};
    EACH_WAY(i) {
        const reals start = inverse ? y[i] : root[i], twice_the_step = error[i] * y[i];
        y[i] = FUSE(twice_the_step, SPLAT(reals, (real)0.5 - margin), start);
        const reals further = FUSE(twice_the_step, SPLAT(reals, (real)0.5 + margin), start);
        differ |= (words)y[i] ^ (words)further;
    }
    return !any_bit((u64v)differ);
}

#undef QUICK_ROOTS
#undef real
#undef reals
#undef words
#undef FUSE
#undef ROUGH_INVERSE_ROOT
