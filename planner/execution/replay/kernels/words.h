// What replay does to each 8-byte word. Compiled for the host, and by NVRTC for the GPU; NVRTC has
// no standard headers.
#ifndef PLANNER_WORDS_H
#define PLANNER_WORDS_H

#ifdef __CUDACC__
#define PLANNER_INLINE __device__ inline
#else
#define PLANNER_INLINE inline
#endif

namespace replay {

typedef unsigned long long Word;

enum Action : Word { kCheck, kFill, kSend, kFetch, kAwait };

// Check that `size` bytes at `address` hold the pattern of `seed`, or fill them with it. A send or
// a fetch copies them to or from the host address `seed`. An await waits for command number `seed`.
struct Command {
  Word action, address, size, seed;
  long long buffer, step;  // only for the message
};

PLANNER_INLINE Word mix(Word x) {
  x = (x ^ x >> 32) * 0xd6e8feb86659fd93ull;
  x = (x ^ x >> 32) * 0xd6e8feb86659fd93ull;
  return x ^ x >> 32;
}

// Words count from the buffer's start, so every copy of a value has the same bytes.
PLANNER_INLINE Word pattern(Word seed, Word index) {
  return mix(seed + index * 0x9e3779b97f4a7c15ull);
}

PLANNER_INLINE Word word_count(const Command& command) { return (command.size + 7) / 8; }

PLANNER_INLINE bool is_whole_and_aligned(const Command& command, Word index) {
  return command.address % 8 == 0 && index * 8 + 8 <= command.size;
}

// `drift` is the hash of everything read so far, less what an unplanned run would have read.
PLANNER_INLINE void fill_word(unsigned char* arena, const Command& command, Word index,
                              Word drift) {
  const Word value = pattern(command.seed + drift, index);
  unsigned char* bytes = arena + command.address + index * 8;
  if (is_whole_and_aligned(command, index)) {
    *reinterpret_cast<Word*>(bytes) = value;
    return;
  }
  for (Word i = 0; i < 8 && index * 8 + i < command.size; ++i) bytes[i] = value >> 8 * i;
}

// This word's share of the drift: zero exactly when it holds the right bytes.
PLANNER_INLINE Word check_word(const unsigned char* arena, const Command& command, Word index) {
  const Word expected = pattern(command.seed, index);
  const unsigned char* bytes = arena + command.address + index * 8;
  if (is_whole_and_aligned(command, index)) {
    return *reinterpret_cast<const Word*>(bytes) ^ expected;
  }
  Word difference = 0;
  for (Word i = 0; i < 8 && index * 8 + i < command.size; ++i) {
    difference |= (bytes[i] ^ (expected >> 8 * i & 0xff)) << 8 * i;
  }
  return difference;
}

}  // namespace replay

#endif
