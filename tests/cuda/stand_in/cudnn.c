/* Stands in for libcudnn. Its heuristics offer two engines: 1 uses tensor cores, and 2 does not. */
#include <stdint.h>
#include <stdlib.h>

enum { HEURISTIC_RESULTS = 202, CONFIG_ENGINE = 300, CONFIG_KNOBS = 302, PLAN_CONFIG = 401,
       ENGINE_INDEX = 1301, ENGINE_KNOBS = 1302, ENGINE_NOTES = 1303, ENGINE_BEHAVIOUR = 1305 };
enum { INT64 = 3, EXECUTION_PLAN = 5, BEHAVIOUR_NOTE = 23 };

long plans, last_engine;

size_t cudnnGetVersion() { return 92400; }
const char* cudnnGetErrorString() { return "stand-in"; }
int cudnnBackendCreateDescriptor(int type, void** made) {
  plans += type == EXECUTION_PLAN;
  *made = calloc(1, 16);
  return 0;
}
int cudnnBackendExecute(void* handle, long* plan) { last_engine = *plan; return 0; }
int cudnnGetReductionWorkspaceSize(void* a, void* b, void* c, void* d, size_t* size) { return *size = 0; }
int cudnnGetReductionIndicesSize(void* a, void* b, void* c, void* d, size_t* size) { return *size = 0; }

int cudnnBackendSetAttribute(long* engine, int name, int type, int64_t count, long** values) {
  if (name == PLAN_CONFIG) *engine = *values[0];
  return 0;
}

int cudnnBackendGetAttribute(long* engine, int name, int type, int64_t wanted, int64_t* count, void* out) {
  int64_t found = 1;
  if (name == HEURISTIC_RESULTS) {
    found = wanted == 1 ? 1 : 2;
    for (int i = 0; out && i < wanted && i < 2; i++) *((long**)out)[i] = i + 1;
  } else if (name == CONFIG_ENGINE) {
    if (out) *((long**)out)[0] = *engine;
  } else if (name == ENGINE_NOTES) {
    found = *engine == 1;
    if (out && found) *(int*)out = 0; /* the note for tensor cores */
  } else if ((name >= ENGINE_KNOBS && name <= ENGINE_BEHAVIOUR) || name == CONFIG_KNOBS) {
    found = 0;
  } else if (out && wanted && type == INT64) {
    *(int64_t*)out = name == ENGINE_INDEX ? *engine : 0;
  } else if (out && type == BEHAVIOUR_NOTE) {
    *(int32_t*)out = 0;
  }
  if (count) *count = found;
  return 0;
}
