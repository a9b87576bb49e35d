// Replays a CSV trace on one of the workspace's peers, as `gdrkit bench workspace` does on ours.
//
//   peers pytorch|async TRACE
//
// It prints one JSON object. PYTORCH_ALLOC_CONF selects expandable segments.
#include <c10/cuda/CUDACachingAllocator.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <fstream>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

namespace caching = c10::cuda::CUDACachingAllocator;

constexpr int kWarmPasses = 20;

struct Event {
  bool allocates;
  uint32_t slot;
  size_t bytes;
};

struct Trace {
  std::vector<Event> events;
  size_t slots = 0, allocations = 0;
};

static void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

static Trace read(const char* path) {
  std::ifstream file(path);
  Trace trace;
  std::unordered_map<size_t, uint32_t> live;
  std::vector<uint32_t> vacant;
  for (std::string line; std::getline(file, line);) {
    size_t id, bytes;
    if (std::sscanf(line.c_str(), "alloc,%zu,%zu", &id, &bytes) == 2) {
      if (vacant.empty()) vacant.push_back(trace.slots++);
      trace.events.push_back({true, live[id] = vacant.back(), bytes});
      vacant.pop_back();
      ++trace.allocations;
    } else if (std::sscanf(line.c_str(), "free,%zu", &id) == 1) {
      vacant.push_back(live.at(id));
      trace.events.push_back({false, vacant.back(), 0});
      live.erase(id);
    }
  }
  if (trace.allocations == 0) throw std::runtime_error("the trace has no allocations");
  for (auto [id, slot] : live) trace.events.push_back({false, slot, 0});
  return trace;
}

template <class Alloc, class Free, class Peak>
static void measure(const Trace& trace, Alloc alloc, Free release, Peak peak) {
  std::vector<void*> blocks(trace.slots);
  auto pass = [&] {
    auto start = std::chrono::steady_clock::now();
    for (const Event& event : trace.events) {
      if (event.allocates) blocks[event.slot] = alloc(event.bytes);
      else release(blocks[event.slot]);
    }
    std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - start;
    check(cudaDeviceSynchronize());
    return time.count() / trace.allocations;
  };
  double first = pass(), best = first;
  size_t first_peak = peak();
  for (int count = 0; count < kWarmPasses; ++count) best = std::min(best, pass());
  std::printf(
      "{\"ns_per_pair\": %.1f, \"first_pass_ns_per_pair\": %.1f, \"peak_reserved_bytes\": %zu, "
      "\"warm_peak_reserved_bytes\": %zu}\n",
      best, first, first_peak, peak());
}

int main(int count, char** arguments) {
  std::string peer = count == 3 ? arguments[1] : "";
  if (peer != "pytorch" && peer != "async") return std::fputs("usage: peers pytorch|async TRACE\n", stderr), 2;
  Trace trace = read(arguments[2]);
  cudaStream_t stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  if (peer == "pytorch") {
    caching::init(1);
    measure(
        trace, [&](size_t bytes) { return caching::raw_alloc_with_stream(bytes, stream); },
        [](void* block) { caching::raw_delete(block); },
        [] { return size_t(caching::getDeviceStats(0).reserved_bytes[0].peak); });
    return 0;
  }
  cudaMemPool_t pool;
  uint64_t keep_all = UINT64_MAX;
  check(cudaDeviceGetDefaultMemPool(&pool, 0));
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep_all));
  measure(
      trace,
      [&](size_t bytes) {
        void* block;
        check(cudaMallocAsync(&block, bytes, stream));
        return block;
      },
      [&](void* block) { check(cudaFreeAsync(block, stream)); },
      [&] {
        uint64_t bytes;
        check(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrReservedMemHigh, &bytes));
        return size_t(bytes);
      });
}
