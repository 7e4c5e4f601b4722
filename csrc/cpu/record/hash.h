#pragma once

#include "core/problem/word_hash.h"

namespace torchops::cpu {

uint64_t hash_words(const WordArray& array);

}  // namespace torchops::cpu
