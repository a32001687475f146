// Vectors with a row for each buffer. At a million rows, page faults cost more than the work done.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <vector>

namespace planner {

// Reserves room and asks for huge pages under it, as NumPy does for its arrays.
template <typename T>
void reserve_large(std::vector<T>& values, std::size_t rows) {
  values.reserve(rows);
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kHugePage = 2 << 20, kPage = 4096;
  if (rows * sizeof(T) < 2 * kHugePage) return;
  const auto first = reinterpret_cast<std::uintptr_t>(values.data()) / kPage * kPage;
  madvise(reinterpret_cast<void*>(first), rows * sizeof(T), MADV_HUGEPAGE);
#endif
}

template <typename T = std::int64_t>
std::vector<T> large_vector(std::size_t rows, std::type_identity_t<T> value = {}) {
  std::vector<T> values;
  reserve_large(values, rows);
  values.assign(rows, value);
  return values;
}

}  // namespace planner
