/* Optimistic Gaussian WQL written by hand for the vector unit: what a processor allows.
   It takes liberties that a library cannot: xorshift draws, a table of step sizes, upper bounds in
   place of means, one start state, ties that are not averaged, no epochs and no regret.
   The build defines G, the number of vectors in flight, and GATHER. */
#include <math.h>
#include <stdlib.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif
#ifdef __AVX512F__
#define W 16 /* runs in a vector */
#else
#define W 8
#endif
typedef float F __attribute__((vector_size(4 * W)));
typedef int I __attribute__((vector_size(4 * W)));
typedef unsigned U __attribute__((vector_size(4 * W)));

#ifdef __AVX512F__
static inline F get(const float *from, I at) { return _mm512_i32gather_ps((__m512i)at, from, 4); }
static inline void put(float *to, I at, F x) { _mm512_i32scatter_ps(to, (__m512i)at, x, 4); }
#else
/* The gather instruction is slower than eight loads on some processors, so both are tried. */
#if defined(__AVX2__) && GATHER
static inline F get(const float *from, I at) { return _mm256_i32gather_ps(from, (__m256i)at, 4); }
#else
static inline F get(const float *x, I at) {
  return F{x[at[0]], x[at[1]], x[at[2]], x[at[3]], x[at[4]], x[at[5]], x[at[6]], x[at[7]]};
}
#endif
static inline void put(float *to, I at, F x) {
  for (int k = 0; k < W; k++) to[at[k]] = x[k];
}
#endif
static inline I get(const int *from, I at) { return (I)get((const float *)from, at); }

static inline U draw(U &x) { return x ^= x << 13, x ^= x >> 17, x ^= x << 5; }

/* The best action by upper bound; a tie goes to the action with the highest random tag. */
static inline I best(const float *upper, I row, int A, U bits, F &high) {
  I top = {};
  U tag = bits;
  high = get(upper, row);
  for (int a = 1; a < A; a++) {
    F u = get(upper + a, row);
    bits = bits << 5 | bits >> 27;
    I wins = (u > high) | ((u == high) & (bits > tag));
    top = wins ? a : top, tag = wins ? bits : tag, high = high > u ? high : u;
  }
  return top;
}

extern "C" double sweep(int S, int A, int K, const int *to, const float *cum, const float *pay,
                        const int *terminal, int first, float q_max, int horizon, int steps, int runs) {
  float *rate = (float *)malloc(4 * (steps + 2));
  for (int n = 1; n < steps + 2; n++) rate[n] = powf(n, -0.2f);
  double total = 0;
#pragma omp parallel for reduction(+ : total)
  for (int batch = 0; batch < runs / (W * G); batch++) {
    int size = W * G * S * A, *visits = (int *)calloc(size, 4);
    float *upper = (float *)malloc(4 * size), *std = (float *)malloc(4 * size);
    for (int i = 0; i < size; i++) std[i] = q_max / sqrtf(12), upper[i] = q_max / 2 + 1.2815516f * std[i];
    I s[G], age[G], base[G];
    U rng[G];
    F earned = {}, unused;
    for (int k = 0; k < W * G; k++) {
      s[k / W][k % W] = first, age[k / W][k % W] = 0, base[k / W][k % W] = k * S * A;
      rng[k / W][k % W] = (k + 1 + W * G * batch) * 0x9E3779B1u;
    }
    for (int t = 0; t < steps; t++)
      for (int g = 0; g < G; g++) {
        I pair = s[g] * A + best(upper, s[g] * A + base[g], A, draw(rng[g]), unused);
        F u = __builtin_convertvector((I)(draw(rng[g]) >> 8), F) * 0x1p-24f, v;
        I slots = pair * K, slot = slots, at = pair + base[g];
        for (int k = 0; k < K - 1; k++) slot = u >= get(cum + k, slots) ? slot + 1 : slot;
        I next = get(to, slot), row = next * A + base[g], ends = get(terminal, next) != 0;
        F r = get(pay, slot), gamma = ends ? F{} : F{} + 0.99f;
        F v_std = get(std, row + best(upper, row, A, rng[g], v));
        I n = get(visits, at) + 1;
        F step = get(rate, n), old = get(upper, at), old_std = get(std, at);
        put((float *)visits, at, (F)n);
        put(upper, at, old + step * (r + gamma * v - old));
        put(std, at, old_std + step * (gamma * v_std - old_std));
        earned += r, age[g] += 1;
        ends |= age[g] == horizon;
        s[g] = ends ? first : next, age[g] = ends ? 0 : age[g];
      }
    for (int k = 0; k < W; k++) total += earned[k];
    free(upper), free(std), free(visits);
  }
  free(rate);
  return total / runs / steps;
}
