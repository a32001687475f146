#pragma once

#include <cstddef>

constexpr size_t device_capacity = 80ull << 30;
