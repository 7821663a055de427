// Powers of the common float dtypes, without branches.
//
// An estimate comes with bounds. Where both round to the same value, so does the exact power; for
// the few elements where they do not, the caller must work harder.
#include "cast.cuh"
#include "elementwise.cuh"
#include "pow.cuh"

INLINE Estimate estimate_in_float(int type, float base, float exponent) {
    const float doublings = exponent * rough_log2(base), power = rough_exp2(doublings);
    const float doubt = fmaf(fabsf(doublings), 0x1p-21f, (1 + fabsf(exponent)) * 0x1p-21f);
    const float lower = fmaf(power, -doubt, power), upper = fmaf(power, doubt, power);
    // A tie between the bounds leaves it unsure, so which way ties go does not matter.
    const auto round = [=](float x) -> u32 {
        return type == BFLOAT16 ? (__float_as_uint(x) + 0x8000) >> 16 : float_to_half(x);
    };
    const bool is_sure = (fabsf(doublings) < 120) & (round(lower) == round(upper));
    return {{round(lower), 0}, is_sure};
}

constexpr int OCTAVE_BITS = 6, OCTAVE = 1 << OCTAVE_BITS;  // steps in a doubling
constexpr int STEP_PLACE = 52 - OCTAVE_BITS;                // in the bits of a double

// The bits of 2^(step / OCTAVE), less the step, so that adding any count of steps gives its power.
struct StepPowers {
    u64 of[OCTAVE] = {};

    INLINE constexpr StepPowers() {
        for (u64 step = 0; step < OCTAVE; ++step) {
            double power = 0;
            for (int n = 20; n > 0; --n) power = 1 + power * (step * LOG_2 / OCTAVE) / n;
            of[step] = (1022ull << 52) + (u64)(power * 0x1p52) - (step << STEP_PLACE);
        }
    }
};

__device__ constexpr StepPowers STEP_POWERS;

INLINE double plus_in_high_word(double x, u32 amount) {
    return __hiloint2double(__double2hiint(x) + amount, __double2loint(x));
}

INLINE double power_of_steps(u32 steps) {
    const double entry = __longlong_as_double(STEP_POWERS.of[steps % OCTAVE]);
    return plus_in_high_word(entry, steps << (STEP_PLACE - 32));
}

// To 37 bits: whole steps come from the table, which leaves little to the two series.
INLINE Estimate estimate_in_double(float base, double exponent) {
    constexpr double STEP = LOG_2 / OCTAVE;
    const float rough_log = rough_log2(base);
    const int base_steps = __float_as_int(fmaf(rough_log, OCTAVE, 0x1.8p23f)) - 0x4B400000;
    const double r = fma((double)base, power_of_steps(-base_steps), -1.0);
    const double log_over_r = fma(r, fma(r, fma(r, fma(r, 0.2, -0.25), 1.0 / 3), -0.5), 1.0);
    const double x = exponent * fma(r, log_over_r, base_steps * STEP);
    const Nearest steps(x, 1 / STEP);
    const double power = power_of_steps(steps.whole) * exp_series<0, 4>(fma(steps.count, -STEP, x));
    // A normal float32 keeps all but the last 29 of a double's bits, so a tie has these.
    constexpr u32 TIE = 1 << 28, DOUBT = 1 << 17;
    const bool is_near_tie = (__double2loint(power) - (TIE - DOUBT)) % (2 * TIE) < 2 * DOUBT;
    const bool is_in_range = (fabsf(rough_log) < 128) & (fabsf(rough_log * (float)exponent) < 125);
    return {{__float_as_uint(power), 0}, is_in_range && !is_near_tie};
}

// What `real_pow` gives, but without its branches, where base and result are normal numbers.
INLINE Estimate estimate_extended(double base, double exponent) {
    const Extended x = log_of_power(Factored(base), exponent);
    const Scaled power = extended_exp(x);
    const bool is_normal = (u32)__double2hiint(base) - (1 << 20) < 2046u << 20;
    const double scaled = plus_in_high_word(power.near_one, (u32)power.doublings << 20);
    return {{(u64)__double_as_longlong(scaled), 0}, is_normal && fabs(x.high) < 700};
}

// Estimates for one exponent. Zeros and NaNs are common in real data, so they are sure too.
template <int TYPE>
struct QuickPower {
    typedef typename Choose<TYPE == FLOAT64, u64, u32>::Type Word;
    static constexpr Word SIGN = (Word)1 << (bits_of(TYPE) - 1);

    double exponent;
    bool is_ordinary;
    Word infinity, kept_sign, of_zero;
    Word nan_sign;  // set if a negative base gives NaN

    INLINE QuickPower(double exponent)
        : exponent(exponent),
          is_ordinary(fabs(exponent) > 0x1p-100 && fabs(exponent) < 512),
          infinity(round_to(TYPE, INFINITE, false)),
          kept_sign(is_odd(exponent) ? SIGN : 0),
          of_zero(exponent > 0 ? 0 : infinity),
          nan_sign(is_whole(exponent) ? 0 : SIGN) {}

    // A NaN is signed as `nan_from` does it.
    INLINE Estimate operator()(Word base) const {
        const Word size = base & ~SIGN;
        Estimate of_size;
        if (TYPE == FLOAT64) of_size = estimate_extended(to_double(TYPE, size), exponent);
        else if (TYPE == FLOAT32) of_size = estimate_in_double(to_float(TYPE, size), exponent);
        else of_size = estimate_in_float(TYPE, to_float(TYPE, size), exponent);
        const Word power = (size == 0 ? of_zero : (Word)of_size.bits.low) | (base & kept_sign);
        const bool is_nan = (size > infinity) | ((base & nan_sign) && size != 0);
        const Word nan = nan_bits(TYPE, 0) | (base & SIGN);
        const bool is_sure = is_ordinary & (of_size.is_sure | (size == 0) | (size > infinity));
        return {{is_nan ? nan : power, 0}, is_sure};
    }
};
