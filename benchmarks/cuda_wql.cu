// Optimistic Gaussian WQL written by hand for CUDA, with a thread for each run. It takes the
// liberties of vector_wql.cc. S, A and K are the numbers of states, actions and outcomes.

__device__ inline unsigned draw(unsigned &x) {
  x ^= x << 13, x ^= x >> 17, x ^= x << 5;
  return x;
}

// The best action by upper bound; a tie goes to the action with the highest random tag.
__device__ inline int best(const float *row, unsigned bits, float &high) {
  int top = 0;
  unsigned tag = bits;
  high = row[0];
  for (int a = 1; a < A; a++) {
    bits = bits << 5 | bits >> 27;
    if (row[a] > high || (row[a] == high && bits > tag)) top = a, tag = bits, high = row[a];
  }
  return top;
}

extern "C" __global__ void sweep(const int *to, const float *cum, const float *pay, const int *terminal,
                                 int first, float q_max, int horizon, int steps, int runs, float *earned) {
  int run = blockIdx.x * blockDim.x + threadIdx.x;
  if (run >= runs) return;
  // Local memory is interleaved among a warp's threads, and stays in the first-level cache.
  float upper[S * A], std[S * A], visits[S * A], total = 0;
  for (int i = 0; i < S * A; i++)
    std[i] = q_max / sqrtf(12), upper[i] = q_max / 2 + 1.2815516f * std[i], visits[i] = 0;
  unsigned rng = (run + 1) * 0x9E3779B1u;
  for (int t = 0, s = first, age = 0; t < steps; t++) {
    float v;
    int pair = s * A + best(upper + s * A, draw(rng), v), slot = pair * K;
    float u = (draw(rng) >> 8) / 16777216.f;
    for (int k = 0; k < K - 1; k++) slot += u >= cum[pair * K + k];
    int next = to[slot], ends = terminal[next];
    float r = pay[slot], gamma = ends ? 0 : 0.99f, step = __powf(++visits[pair], -0.2f);
    float v_std = std[next * A + best(upper + next * A, rng, v)];
    upper[pair] += step * (r + gamma * v - upper[pair]);
    std[pair] += step * (gamma * v_std - std[pair]);
    total += r, ends |= ++age == horizon;
    s = ends ? first : next, age = ends ? 0 : age;
  }
  earned[run] = total / steps;
}
