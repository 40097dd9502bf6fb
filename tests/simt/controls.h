// Tests control and inspect the emulated device through these functions.
#pragma once

extern "C" {

// Sets up the device, and clears the log of launches. Each multiprocessor holds `occupancy` blocks,
// and a cooperative launch gets only `granted` multiprocessors. The kernels behave as if compiled
// for the compute capability `target`, such as 75.
void simt_reset(int multiprocessors, int occupancy, int granted, int target, unsigned first_seed);

// Changes a multiprocessor's shared memory from an H100's 228 KB, until the next reset.
void simt_set_shared_memory(int bytes);

// Makes `device` current, and returns the device that was current before.
int simt_set_device(int device);

// Returns a line for each of this thread's launches since the reset, with its device, stream and
// kernel.
const char* simt_launches();
}
