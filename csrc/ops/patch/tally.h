// The counts behind the report of `python -m torchops run`. They lie in a mapped file, so those of
// a worker that is killed, as pools and loaders end theirs, are complete too.
#pragma once

#include <string>
#include <string_view>

namespace torchops::ops::patch {

// From now on this process counts in a new file. A forked child counts nothing until it calls this.
void open_tally(const std::string& path);

// Adds one to an entry of a section. The first call also notes its site, and may take the GIL.
void tally(std::string_view section, std::string_view entry);

}  // namespace torchops::ops::patch
