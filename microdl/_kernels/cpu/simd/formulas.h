// The elementwise formulas of float32, for both devices. `Floats` is a vector in pointwise.cpp and one number in
// cuda/pointwise.cu. Each of those defines FORMULA, ZERO and the elementary functions before it includes this.

// A function of x, and its backward: g times the slope. There x is what the op saved, its input or its result.
#define FUNCTION(name, value, gradient) \
    FORMULA(name##_forward, x, unused, value) FORMULA(name##_backward, g, x, gradient)

constexpr float CUBIC = 0.044715f, TWICE_SLOPE = 1.59576912f;  // of GELU's tanh approximation

INLINE Floats sign_of(Floats x) { return x > 0 ? ZERO + 1 : x < 0 ? ZERO - 1 : ZERO; }
INLINE Floats cubic_gate(Floats x) { return sigmoid(TWICE_SLOPE * (x + CUBIC * x * x * x)); }
// The slope of x * sigmoid(u), given the sigmoid and the slope of u.
INLINE Floats gated_slope(Floats x, Floats gate, Floats inner) { return gate * (1 + x * (1 - gate) * inner); }

FORMULA(add, x, y, x + y)
FORMULA(sub, x, y, x - y)
FORMULA(mul, x, y, x * y)
FORMULA(div, x, y, x / y)
FORMULA(maximum, x, y, ((x > y) | (x != x)) ? x : y)
FORMULA(minimum, x, y, ((x < y) | (x != x)) ? x : y)
FORMULA(neg, x, unused, -x)
FORMULA(sign, x, unused, sign_of(x))
FORMULA(cube, x, unused, x * x * x)
FORMULA(clamp_min_backward, g, x, x >= a ? g : ZERO)
FORMULA(clamp_max_backward, g, x, x <= a ? g : ZERO)
FORMULA(elu_inplace_backward, g, y, y > 0 ? g : g * (y + a))
FORMULA(prelu, x, y, x > 0 ? x : x * y)
FORMULA(prelu_slope, x, y, x > 0 ? ZERO + 1 : y)
FUNCTION(sin, sine(x, 0), g * sine(x, 0.5))
FUNCTION(cos, sine(x, 0.5), -g * sine(x, 0))
FORMULA(pow, x, y, power(x, y))
FORMULA(remainder, x, y, modulo(x, y))
FORMULA(atan2, y, x, angle(y, x))
FUNCTION(atan, angle(x, ZERO + 1), g / (1 + x * x))
FUNCTION(erf, error_function(x), g * 1.12837917f * exp(-x * x))
FUNCTION(expm1, x > 1 ? full_exp(x) - 1 : x == 0 ? x : expm1(x), g * (x + 1))
FUNCTION(log1p, abs(x) < 0x1p-24f ? x : abs(x) < 0.5f ? log1p(x) : log(1 + x), g / (1 + x))
FUNCTION(huber, clamp(x, -a, a) * (x - 0.5f * clamp(x, -a, a)), g * clamp(x, -a, a))
FUNCTION(abs, abs(x), g * sign_of(x))
FUNCTION(square, x * x, g * (2 * x))
FUNCTION(reciprocal, 1 / x, -g * (x * x))
FUNCTION(sqrt, sqrt(x), g / (2 * x))
FUNCTION(rsqrt, 1 / sqrt(x), -0.5f * g * (x * x * x))
FUNCTION(exp, full_exp(x), g * x)
FUNCTION(log, log(x), g / x)
FUNCTION(relu, max(ZERO, x), x <= 0 ? ZERO : g)
FUNCTION(leaky_relu, x > 0 ? x : x * a, x > 0 ? g : g * a)
FUNCTION(hardtanh, clamp(x, a, b), ((x <= a) | (x >= b)) ? ZERO : g)
FUNCTION(clamp, clamp(x, a, b), ((x >= a) & (x <= b)) ? g : ZERO)
FUNCTION(hardsigmoid, clamp(x + 3, 0, 6) / 6, abs(x) < 3 ? g / 6 : ZERO)
FUNCTION(hardswish, x * clamp(x + 3, 0, 6) / 6, x <= -3 ? ZERO : x < 3 ? g * (x / 3 + 0.5f) : g)
FUNCTION(elu, x > 0 ? x : a * expm1(x), x > 0 ? g : g * a * exp(x))
FUNCTION(softplus, x * a > b ? x : softplus(x * a) * (1 / a), x * a > b ? g : g * sigmoid(x * a))
FUNCTION(sigmoid, sigmoid(x), g * x * (1 - x))
FUNCTION(logsigmoid, -softplus(-x), g * sigmoid(-x))
FUNCTION(tanh, tanh(x), g * (1 - x * x))
FUNCTION(silu, x / (1 + quick_exp(-x)), g * gated_slope(x, sigmoid(x), 1 + ZERO))
FUNCTION(gelu, x * normal_cdf(x), g * (normal_cdf(x) + x * bell(x) * 0.398942280f))
FUNCTION(gelu_tanh, x * cubic_gate(x), g * gated_slope(x, cubic_gate(x), TWICE_SLOPE * (1 + 3 * CUBIC * x * x)))
