#pragma once

#include <cstddef>

constexpr size_t device_capacity = 80ull << 30;

bool take_capacity(size_t size);
void return_capacity(size_t size);

char* reserve_addresses(size_t size);
size_t free_addresses(char* start);  // gives their size, or 0 if none start there
void discard(char* start, size_t size);
