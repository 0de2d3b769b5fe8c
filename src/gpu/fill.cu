// Philox4x32-10 fills, compiled at run time by NVRTC. They mirror sample/curand.rs,
// sample/fill.rs and sample/launch.rs, and need no header.

typedef unsigned int u32;
typedef unsigned long long u64;

// The same numbers as in gpu/device.rs.
enum Distribution { U32 = 0, UNIFORM = 1, UNIFORM_F64 = 2, NORMAL = 3 };

struct alignas(16) Block {
  u32 word[4];
};

// The block that lies `ahead` blocks past the counter (high, low).
static __device__ Block philox(u64 seed, u64 high, u64 low, u64 ahead) {
  low += ahead;
  high += low < ahead;
  u32 c0 = u32(low), c1 = u32(low >> 32), c2 = u32(high), c3 = u32(high >> 32);
  u32 k0 = u32(seed), k1 = u32(seed >> 32);
#pragma unroll
  for (int round = 0; round < 10; round++) {
    u64 product0 = u64(c0) * 0xd2511f53u, product2 = u64(c2) * 0xcd9e8d57u;
    c0 = u32(product2 >> 32) ^ c1 ^ k0;
    c1 = u32(product2);
    c2 = u32(product0 >> 32) ^ c3 ^ k1;
    c3 = u32(product0);
    k0 += 0x9e3779b9u;
    k1 += 0xbb67ae85u;
  }
  return {{c0, c1, c2, c3}};
}

static __device__ float uniform(u32 word) { return word * 0x1p-32f + 0x1p-33f; }

// Replaces two words with the bits of their values. With `half_open`, a uniform 1 becomes 0.
static __device__ void convert(u32 distribution, bool half_open, u32 &first, u32 &second) {
  if (distribution == UNIFORM) {
    float a = uniform(first), b = uniform(second);
    first = half_open && a == 1.0f ? 0 : __float_as_uint(a);
    second = half_open && b == 1.0f ? 0 : __float_as_uint(b);
  } else if (distribution == UNIFORM_F64) {
    double value = (first ^ (u64(second) << 21)) * 0x1p-53 + 0x1p-54;
    u64 bits = half_open && value == 1.0 ? 0 : __double_as_longlong(value);
    first = u32(bits);
    second = u32(bits >> 32);
  } else if (distribution == NORMAL) {
    const float step = 6.2831855f * 0x1p-32f;
    float radius = sqrtf(-2.0f * logf(uniform(first))), sine, cosine;
    // The hardware's approximation, which is what cuRAND uses.
    __sincosf(second * step + step / 2, &sine, &cosine);
    first = __float_as_uint(radius * sine);
    second = __float_as_uint(radius * cosine);
  }
}

static __device__ Block converted(u32 distribution, bool half_open, Block block) {
  convert(distribution, half_open, block.word[0], block.word[1]);
  convert(distribution, half_open, block.word[2], block.word[3]);
  return block;
}

// Both kernels write `words` words of the array, from the word `start`, which is a multiple of
// what the threads write in one round. `out` is aligned to 16 bytes.

// Four consecutive words a thread.
extern "C" __global__ void fill_stream(u32 *out, u64 start, u64 words, u32 distribution, u64 seed,
                                       u64 offset, u64 subsequence) {
  const u32 skew = offset % 4;
  const u64 stride = u64(gridDim.x) * blockDim.x;
  for (u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x; 4 * i < words; i += stride) {
    Block block = philox(seed, subsequence, offset / 4, start / 4 + i);
    if (skew != 0) {
      Block next = philox(seed, subsequence, offset / 4, start / 4 + i + 1);
      for (u32 shift = 0; shift < skew; shift++) {
        block = {{block.word[1], block.word[2], block.word[3], next.word[0]}};
        next = {{next.word[1], next.word[2], next.word[3], 0}};
      }
    }
    block = converted(distribution, false, block);
    if (4 * i + 4 <= words) {
      reinterpret_cast<Block *>(out)[i] = block;
    } else {
#pragma unroll
      for (u32 j = 0; j < 3; j++) {
        if (4 * i + j < words) out[4 * i + j] = block.word[j];
      }
    }
  }
}

// The layout of a torch launch with `threads` threads, however many this launch has.
extern "C" __global__ void fill_launch(u32 *out, u64 start, u64 words, u32 distribution, u64 seed,
                                       u64 offset, u64 threads) {
  const u32 width = distribution == UNIFORM_F64 ? 2 : 1;
  const u64 stride = u64(gridDim.x) * blockDim.x, first_round = start / (4 * threads);
  for (u64 thread = u64(blockIdx.x) * blockDim.x + threadIdx.x; thread < threads; thread += stride) {
    for (u64 round = 0; round * 4 * threads < words; round++) {
      Block block = philox(seed, thread, offset / 4, first_round + round);
      block = converted(distribution, true, block);
#pragma unroll
      for (u32 j = 0; j < 4; j++) {
        u32 within = j & (width - 1);
        u64 at = (4 * round + j - within) * threads + thread * width + within;
        if (at < words) out[at] = block.word[j];
      }
    }
  }
}
