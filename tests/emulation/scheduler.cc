// Runs a grid one block at a time, each thread as a fiber.
//
// The schedule is as unfair as CUDA allows, so that a missing barrier shows: a warp runs until it
// must wait for the block, and a thread until it must wait for anyone. The order of threads and of
// blocks turns round from one to the next.
#include <sanitizer/common_interface_defs.h>
#include <ucontext.h>

#include <mutex>

#include "cuda_runtime.h"

namespace emulation {
namespace {

constexpr unsigned kWarp = 32;
constexpr size_t kStackBytes = 64 << 10;

enum class State { at_warp_barrier, at_block_barrier, done };

struct Fiber {
  void* resume[5];  // for __builtin_setjmp, which unlike swapcontext makes no system call
  const void* stack;
  size_t stack_bytes;
  State state;
};

Fiber scheduler, fibers[1024];
const std::function<void()>* kernel;

[[gnu::noinline, gnu::no_sanitize_address]] void jump(Fiber& to) {
  __builtin_longjmp(to.resume, 1);
}

[[gnu::noinline, gnu::no_sanitize_address]] void transfer(Fiber& from, Fiber& to) {
  __sanitizer_start_switch_fiber(nullptr, to.stack, to.stack_bytes);
  if (!__builtin_setjmp(from.resume)) jump(to);
  __sanitizer_finish_switch_fiber(nullptr, &to == &scheduler ? &scheduler.stack : nullptr,
                                  &to == &scheduler ? &scheduler.stack_bytes : nullptr);
}

void stop(State state) {
  fibers[threadIdx.x].state = state;
  transfer(fibers[threadIdx.x], scheduler);
}

void thread_main() {
  __sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_bytes);
  for (;;) {
    stop(State::done);
    (*kernel)();
  }
}

// Gives a fiber a new stack, and runs it up to its first wait for a kernel.
[[gnu::noinline]] void start(unsigned thread) {
  static char stacks[1024][kStackBytes];
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[thread], 0, kStackBytes};
  makecontext(&context, thread_main, 0);
  fibers[thread].stack = stacks[thread], fibers[thread].stack_bytes = kStackBytes;
  threadIdx = thread;
  __sanitizer_start_switch_fiber(nullptr, stacks[thread], kStackBytes);
  if (!__builtin_setjmp(scheduler.resume)) setcontext(&context);
  __sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr);
}

bool all_in(State state, unsigned first, unsigned count) {
  return std::all_of(fibers + first, fibers + first + count,
                     [&](const Fiber& fiber) { return fiber.state == state; });
}

bool run_block(unsigned threads, bool reversed) {
  do {
    for (unsigned w = 0; w < threads; w += kWarp) {
      const unsigned first = reversed ? threads - kWarp - w : w;
      do {
        for (unsigned lane = 0; lane < kWarp; ++lane) {
          threadIdx = first + (reversed ? kWarp - 1 - lane : lane);
          transfer(scheduler, fibers[threadIdx.x]);
        }
      } while (all_in(State::at_warp_barrier, first, kWarp));
    }
  } while (all_in(State::at_block_barrier, 0, threads));
  return all_in(State::done, 0, threads);
}

}  // namespace

void wait_for_block() { stop(State::at_block_barrier); }
void wait_for_warp() { stop(State::at_warp_barrier); }

bool run_grid(unsigned blocks, unsigned threads, const std::function<void()>& body) {
  static std::mutex device;
  static unsigned started = 0, launches = 0;
  const std::lock_guard lock(device);
  while (started < threads) start(started++);
  kernel = &body, gridDim = blocks;
  // The period is odd, so that an operator of two launches gets both orders too.
  const bool reversed = ++launches % 7 % 2;
  for (unsigned block = 0; block < blocks; ++block) {
    blockIdx = reversed ? blocks - 1 - block : block;
    if (run_block(threads, reversed != block % 2)) continue;
    started = 0;  // some fibers are stuck inside the kernel
    return false;
  }
  return true;
}

}  // namespace emulation
