// What the test programs in this folder share.
#pragma once

#include <cstdio>
#include <cstdlib>

inline int current_seed = 0;

#define CHECK(condition)                                                                 \
  do {                                                                                   \
    if (!(condition)) {                                                                  \
      std::printf("%s:%d, seed %d: %s\n", __FILE__, __LINE__, current_seed, #condition); \
      std::exit(1);                                                                      \
    }                                                                                    \
  } while (false)
