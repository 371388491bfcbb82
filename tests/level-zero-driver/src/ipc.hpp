// Shares allocations between processes, through the files that hold them.
#pragma once

#include "memory.hpp"

namespace driver {

// Gives a file to an allocation that has no addresses yet.
void create_file(Allocation &allocation);
void close_files(Allocation &allocation);
// Returns the descriptor of the allocation's IPC handles, which stays the driver's.
int export_file(Allocation &allocation);
// The descriptor stays the caller's.
ze_result_t import_file(const std::shared_ptr<Allocation> &made, int file, void **address);

// Intel's driver has one mutex for its IPC handles. Freeing takes it too, and a blocking free waits with it.
class IpcLock {
  public:
    explicit IpcLock(Call &call);
    IpcLock(const IpcLock &) = delete;
    ~IpcLock();
};

void add_ipc_entries(ze_api_version_t version, ze_mem_dditable_t &table);
void *ipc_function(const std::string &name);

} // namespace driver
