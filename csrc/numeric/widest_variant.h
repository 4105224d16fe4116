// Sends every call of a glibc math function to its widest vector variant.
//
// The scalar function and its variants differ in their last bits, and the compiler picks one for
// each loop. But a value that is computed twice must be equal both times: the gradient of a
// maximum, and its index, compare the operand with that maximum. So this file defines the narrower
// symbols itself, local to the kernel. Each repeats its arguments across the widest register, and
// jumps.
#pragma once

// An instruction is applied to both argument registers, whose number `\r` stands for.
#define TORCHOPS_FORWARD(symbol, instruction, widest)                                          \
  __asm__(".pushsection .text\n" symbol ":\n.irp r, 0, 1\n" instruction "\n.endr\njmp " widest \
          "@PLT\n.popsection");

// In a symbol, the letters b to e stand for SSE, AVX, AVX2 and AVX-512, and a number for the lanes.
// `suffix` is "s" for float32 and "d" for float64.
#if defined(__AVX512F__) || defined(TORCHOPS_CPU_HAS_AVX512)
#define TORCHOPS_WIDEST(scalar, suffix, b, c, d, e)                     \
  TORCHOPS_FORWARD(scalar, "vbroadcasts" suffix " %xmm\\r, %zmm\\r", e) \
  TORCHOPS_FORWARD(b, "vshuff32x4 $0, %zmm\\r, %zmm\\r, %zmm\\r", e)    \
  TORCHOPS_FORWARD(c ":\n" d, "vshuff32x4 $0x44, %zmm\\r, %zmm\\r, %zmm\\r", e)
#elif defined(__AVX2__)
#define TORCHOPS_WIDEST(scalar, suffix, b, c, d, e)                     \
  TORCHOPS_FORWARD(scalar, "vbroadcasts" suffix " %xmm\\r, %ymm\\r", d) \
  TORCHOPS_FORWARD(b, "vinsertf128 $1, %xmm\\r, %ymm\\r, %ymm\\r", d)   \
  TORCHOPS_FORWARD(c, "", d)
#else
#define TORCHOPS_WIDEST(scalar, suffix, b, c, d, e) \
  TORCHOPS_FORWARD(scalar, "shufp" suffix " $0, %xmm\\r, %xmm\\r", b)
#endif

// `args` has a "v" for each argument.
#define TORCHOPS_USE_WIDEST(name, args)                                                    \
  TORCHOPS_WIDEST(name "f", "s", "_ZGVbN4" args "_" name "f", "_ZGVcN8" args "_" name "f", \
                  "_ZGVdN8" args "_" name "f", "_ZGVeN16" args "_" name "f")               \
  TORCHOPS_WIDEST(name, "d", "_ZGVbN2" args "_" name, "_ZGVcN4" args "_" name,             \
                  "_ZGVdN4" args "_" name, "_ZGVeN8" args "_" name)
