/* A TensorFlow PluggableDevice of type "GPU" over ordinary memory. See simulated_gpu.py. */

#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tensorflow/c/experimental/stream_executor/stream_executor.h"

/* Read and set from Python. A copy is one from the host to a device. */
atomic_long copies, copies_by_main_thread, copies_under_way;
atomic_long copy_microseconds; /* how long each takes */
atomic_long copies_held;       /* while set, none finishes */

typedef const SP_Device* Device;
typedef SP_DeviceMemoryBase Memory;
typedef TF_Status* Status;

/* Memory. A device's bytes are scrambled, so a host kernel that reads them gets garbage. */

enum { SCRAMBLE = 0x5a, ALIGNMENT = 256 };

static void scramble(char* to, const char* from, uint64_t size) {
  for (uint64_t i = 0; i < size; i++) to[i] = from[i] ^ SCRAMBLE;
}

static void* allocate_on_host(Device device, uint64_t size) {
  void* block;
  return posix_memalign(&block, ALIGNMENT, size ? size : 1) ? NULL : block;
}

static void free_on_host(Device device, void* block) { free(block); }

static void allocate(Device device, uint64_t size, int64_t space, Memory* memory) {
  memory->struct_size = SP_DEVICE_MEMORY_BASE_STRUCT_SIZE;
  memory->opaque = allocate_on_host(device, size);
  memory->size = size;
}

static void deallocate(Device device, Memory* memory) { free(memory->opaque); }

static TF_Bool allocator_stats(Device device, SP_AllocatorStats* stats) { return false; }

static TF_Bool memory_usage(Device device, int64_t* unused, int64_t* total) {
  *unused = *total = 1L << 31;
  return true;
}

static void zero(Device device, SP_Stream stream, Memory* memory, uint64_t size, Status status) {
  memset(memory->opaque, SCRAMBLE, size);
}

/* Copies. */

static void to_device(Device device, Memory* to, const void* from, uint64_t size, Status status) {
  copies_under_way++;
  copies_by_main_thread += gettid() == getpid();
  while (copies_held) usleep(1000);
  if (copy_microseconds) usleep(copy_microseconds);
  scramble(to->opaque, from, size);
  copies_under_way--;
  copies++;
}

static void to_host(Device device, void* to, const Memory* from, uint64_t size, Status status) {
  scramble(to, from->opaque, size);
}

static void across(Device device, Memory* to, const Memory* from, uint64_t size, Status status) {
  memcpy(to->opaque, from->opaque, size);
}

/* Streams. Each does its work at once, so there is never anything to wait for. */

static void stream_to_device(Device device, SP_Stream stream, Memory* to, const void* from,
                             uint64_t size, Status status) {
  to_device(device, to, from, size, status);
}

static void stream_to_host(Device device, SP_Stream stream, void* to, const Memory* from,
                           uint64_t size, Status status) {
  to_host(device, to, from, size, status);
}

static void stream_across(Device device, SP_Stream stream, Memory* to, const Memory* from,
                          uint64_t size, Status status) {
  across(device, to, from, size, status);
}

static TF_Bool call_back(Device device, SP_Stream stream, SE_StatusCallbackFn call, void* argument) {
  Status status = TF_NewStatus();
  call(argument, status);
  TF_DeleteStatus(status);
  return true;
}

static void create_stream(Device device, SP_Stream* stream, Status status) { *stream = malloc(1); }

static void create_event(Device device, SP_Event* event, Status status) { *event = malloc(1); }

static SE_EventStatus event_status(Device device, SP_Event event) { return SE_EVENT_COMPLETE; }

/* Registration. TensorFlow insists on every callback, so those without work get this one. */

static void nothing(void) {}

static void create_executor(const SP_Platform* platform, SE_CreateStreamExecutorParams* params,
                            Status status) {
  SP_StreamExecutor* executor = params->stream_executor;
  void** last = (void**)&executor->host_callback;
  for (void** slot = (void**)&executor->allocate; slot <= last; slot++) *slot = (void*)nothing;
  executor->struct_size = SP_STREAMEXECUTOR_STRUCT_SIZE;
  executor->allocate = allocate;
  executor->deallocate = deallocate;
  executor->host_memory_allocate = allocate_on_host;
  executor->host_memory_deallocate = free_on_host;
  executor->get_allocator_stats = allocator_stats;
  executor->device_memory_usage = memory_usage;
  executor->mem_zero = zero;
  executor->sync_memcpy_htod = to_device;
  executor->sync_memcpy_dtoh = to_host;
  executor->sync_memcpy_dtod = across;
  executor->memcpy_htod = stream_to_device;
  executor->memcpy_dtoh = stream_to_host;
  executor->memcpy_dtod = stream_across;
  executor->host_callback = call_back;
  executor->create_stream = create_stream;
  executor->create_event = create_event;
  executor->get_event_status = event_status;
}

static void count_devices(const SP_Platform* platform, int* count, Status status) {
  *count = atoi(getenv("SIMULATED_GPUS"));
}

static void create_device(const SP_Platform* platform, SE_CreateDeviceParams* params,
                          Status status) {
  params->device->struct_size = SP_DEVICE_STRUCT_SIZE;
  params->device->ordinal = params->ordinal;
}

static void create_device_fns(const SP_Platform* platform, SE_CreateDeviceFnsParams* params,
                              Status status) {
  params->device_fns->struct_size = SP_DEVICE_FNS_STRUCT_SIZE;
}

static void create_timer_fns(const SP_Platform* platform, SP_TimerFns* timer, Status status) {
  timer->struct_size = SP_TIMER_FNS_STRUCT_SIZE;
  timer->nanoseconds = (void*)nothing;
}

void SE_InitPlugin(SE_PlatformRegistrationParams* params, Status status) {
  SP_Platform* platform = params->platform;
  platform->struct_size = SP_PLATFORM_STRUCT_SIZE;
  platform->name = "SIMULATED";
  platform->type = "GPU";
  platform->use_bfc_allocator = true;
  platform->force_memory_growth = true;

  SP_PlatformFns* functions = params->platform_fns;
  functions->struct_size = SP_PLATFORM_FNS_STRUCT_SIZE;
  functions->get_device_count = count_devices;
  functions->create_device = create_device;
  functions->create_device_fns = create_device_fns;
  functions->create_stream_executor = create_executor;
  functions->create_timer_fns = create_timer_fns;
  functions->destroy_device = (void*)nothing;
  functions->destroy_device_fns = (void*)nothing;
  functions->destroy_stream_executor = (void*)nothing;
  functions->destroy_timer_fns = (void*)nothing;
  params->destroy_platform = (void*)nothing;
  params->destroy_platform_fns = (void*)nothing;
}
