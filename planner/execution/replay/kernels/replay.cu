// Follows words.h. One launch runs commands [first, last), which all fill or all check.

struct Outcome {
  replay::Word drift;
  replay::Word first_failed;  // a command's index
};

// Each block takes one chunk of one command; command c starts at chunk `first_chunk[c]`.
extern "C" __global__ void run_commands(unsigned char* arena, const replay::Command* commands,
                                        const replay::Word* first_chunk, Outcome* outcome,
                                        replay::Word first, replay::Word last,
                                        replay::Word chunk_words) {
  using replay::Word;
  const Word chunk = first_chunk[first] + blockIdx.x;
  while (last - first > 1) {
    const Word middle = first + (last - first) / 2;
    (first_chunk[middle] <= chunk ? first : last) = middle;
  }
  const replay::Command command = commands[first];
  const Word begin = (chunk - first_chunk[first]) * chunk_words;
  const Word words = replay::word_count(command);
  const Word end = begin + chunk_words < words ? begin + chunk_words : words;

  if (command.action == replay::kFill) {
    const Word drift = outcome->drift;
    for (Word i = begin + threadIdx.x; i < end; i += blockDim.x) {
      replay::fill_word(arena, command, i, drift);
    }
    return;
  }
  Word difference = 0;
  for (Word i = begin + threadIdx.x; i < end; i += blockDim.x) {
    difference |= replay::check_word(arena, command, i);
  }
  if (difference != 0) {
    atomicAdd(&outcome->drift, difference);
    atomicMin(&outcome->first_failed, first);
  }
}
