// The sums that tensors' checksums are made of, as python/seedbank/torch/_records/words.py defines
// them. This is compiled after fill.cu. Sums modulo 2^64 are the same in any order.

// The same numbers and fields as in gpu/checksum.rs.
const u32 SIDE = 2048, ROW_BYTES = 4 * SIDE, TILE_ROWS = 4, MOST_STRETCHES = 120, LANES = 32;

struct Stretch {
  u64 address, begin, end;
  u32 first_tile, first_sum;
};

struct Table {
  u32 count, tiles;
  Stretch stretches[MOST_STRETCHES];
};

static __device__ u64 weighted(u32 word, u32 key) { return u64(int(word)) * key; }

// A lane's share of the row that begins `at` bytes into the whole tensor.
static __device__ u64 row_sum(const Stretch stretch, u64 at, const u32 *keys, u32 lane) {
  // This may lie before the stretch, of which only its own bytes are read.
  const u64 address = stretch.address - stretch.begin + at;
  u64 sum = 0;
  if (stretch.begin <= at && at + ROW_BYTES <= stretch.end && address % 4 == 0) {
#pragma unroll 16
    for (u32 step = 0; step < SIDE / LANES; step++) {
      const u32 column = step * LANES + lane;
      sum += weighted(reinterpret_cast<const u32 *>(address)[column], keys[column]);
    }
    return sum;
  }
  for (u32 column = lane; column < SIDE && at + 4 * column < stretch.end; column += LANES) {
    u32 word = 0;
#pragma unroll
    for (u32 j = 0; j < 4; j++) {
      const u64 byte = 4 * column + j;
      if (at + byte < stretch.begin || at + byte >= stretch.end) continue;
      word |= u32(*reinterpret_cast<const unsigned char *>(address + byte)) << 8 * j;
    }
    sum += weighted(word, keys[column]);
  }
  return sum;
}

// A warp a tile. Tiles are counted from a tensor's beginning, so each lies within one block.
extern "C" __global__ void add_block_sums(u64 *sums, const u32 *column_keys, const u64 *row_keys,
                                          const Table table) {
  const u32 lane = threadIdx.x % LANES, warps = gridDim.x * blockDim.x / LANES;
  u32 number = 0;
  for (u32 tile = (blockIdx.x * blockDim.x + threadIdx.x) / LANES; tile < table.tiles; tile += warps) {
    while (number + 1 < table.count && table.stretches[number + 1].first_tile <= tile) number++;
    const Stretch stretch = table.stretches[number];
    const u64 first_row =
        (stretch.begin / (TILE_ROWS * ROW_BYTES) + tile - stretch.first_tile) * TILE_ROWS;
    u64 sum = 0;
    for (u64 row = first_row; row < first_row + TILE_ROWS; row++) {
      sum += row_sum(stretch, row * ROW_BYTES, column_keys, lane) * row_keys[row % SIDE];
    }
    for (u32 distance = LANES / 2; distance; distance /= 2) {
      sum += __shfl_down_sync(0xffffffff, sum, distance);
    }
    if (lane == 0) atomicAdd(&sums[stretch.first_sum + first_row / SIDE], sum);
  }
}
