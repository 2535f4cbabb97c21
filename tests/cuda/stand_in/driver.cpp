// Stands in for libcuda. A recording replays its copies, and nothing else.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <vector>

struct Copy { void* to; const void* from; size_t size; };
using Recording = std::vector<Copy>;
struct Stream { Recording* recording; };

static bool holds_gil() {
  static auto check = (int (*)())dlsym(RTLD_DEFAULT, "PyGILState_Check");
  return check && check();
}

extern "C" {
long replays, waits, waits_holding_gil;

int cuDeviceGetCount(int* count) { *count = 2; return 0; }
int cuDeviceTotalMem_v2(size_t* size, int) { *size = 16ul << 30; return 0; }
int cuStreamCreate(Stream** stream, unsigned) { *stream = new Stream(); return 0; }
int cuMemAlloc_v2(void** p, size_t size) { *p = calloc(1, size); return 0; }
int cuMemAllocHost_v2(void** p, size_t size) { return cuMemAlloc_v2(p, size); }
int cuEventSynchronize(void*) { waits++; waits_holding_gil += holds_gil(); return 0; }
int cuMemcpyAsync(void* to, const void* from, size_t size, Stream* stream) {
  if (stream->recording) stream->recording->push_back({to, from, size});
  else memcpy(to, from, size);
  return 0;
}
int cuStreamBeginCapture_v2(Stream* stream, int) { stream->recording = new Recording(); return 0; }
int cuStreamEndCapture(Stream* stream, Recording** made) {
  *made = stream->recording;
  stream->recording = nullptr;
  return 0;
}
int cuGraphInstantiateWithFlags(Recording** ready, Recording* made, unsigned long) { *ready = made; return 0; }
int cuGraphLaunch(Recording* ready, Stream*) {
  replays++;
  if (!getenv("STAND_IN_BAD_REPLAY"))
    for (auto& copy : *ready) memcpy(copy.to, copy.from, copy.size);
  return 0;
}
}
