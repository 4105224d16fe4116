// Tests <torchops/transform.cuh> as a C++ user would call it. Compiled as C++ it runs on the CPU,
// and compiled by nvcc it runs on CUDA.
#include <cstdio>
#include <cstdlib>
#include <list>
#include <string>
#include <torchops/transform.cuh>
#include <vector>

#ifdef __CUDACC__
#define EITHER __host__ __device__
const torchops::Cuda place{};
#else
#define EITHER
const torchops::Cpu place{};
#endif

template <class T>
T* allocate(long count) {
#ifdef __CUDACC__
  T* memory = nullptr;
  if (cudaMallocHost(&memory, count * sizeof(T)) != cudaSuccess) std::abort();
  return memory;
#else
  static std::list<std::vector<T> > kept;
  return kept.emplace_back(count).data();
#endif
}

void finish() {
#ifdef __CUDACC__
  if (cudaDeviceSynchronize() != cudaSuccess) std::abort();
#endif
}

#define EXPECT(condition) \
  if (!(condition)) std::printf("line %d: %s\n", __LINE__, #condition), std::exit(1)

struct Counting {
  long at;
  EITHER long operator[](long i) const { return at + i; }
  long operator-(Counting other) const { return at - other.at; }
};

struct Strided {
  float* data;
  long step;
  EITHER float& operator[](long i) const { return data[i * step]; }
  Strided operator+(long i) const { return {data + i * step, step}; }
};

struct Point {
  float x, y, z;
};

struct Mix {
  template <class A, class B>
  EITHER double operator()(A a, B b) const {
    return 3.0 * a + b;
  }
  EITHER float operator()(Point p) const { return p.x + p.z; }
  EITHER float operator()(long n) const { return n * 0.5f; }
};

template <class A, class B, class Out>
void check_pointers() {
  constexpr long size = 5100;
  A* a = allocate<A>(size);
  B* b = allocate<B>(size);
  Out* out = allocate<Out>(size);
  for (long i = 0; i < size; ++i) a[i] = A(i % 31), b[i] = B(i % 7);
  for (const long count : {0, 1, 31, 32, 257, 5000}) {
    for (const long offset : {0, 1, 3}) {
      for (long i = 0; i < size; ++i) out[i] = Out(111);
      const A* first = a + offset;
      EXPECT(torchops::transform(place, first, first + count, b + 2 * offset, out + 1, Mix{}) ==
             out + 1 + count);
      finish();
      for (long i = 0; i < count; ++i) EXPECT(out[i + 1] == Out(3 * first[i] + b[i + 2 * offset]));
      EXPECT(out[0] == 111 && out[count + 1] == 111);
    }
  }
}

int main() {
  check_pointers<float, float, float>();
  check_pointers<unsigned char, short, int>();
  check_pointers<double, signed char, unsigned char>();
  check_pointers<char, char, char>();

  constexpr long count = 1000;
  float* values = allocate<float>(2 * count);
  torchops::transform(place, Counting{10}, Counting{10 + count}, Strided{values, 2}, Mix{});
  torchops::transform(place, Counting{0}, Counting{count}, Strided{values, 2},
                      Strided{values + 1, 2}, Mix{});
  finish();
  for (long i = 0; i < count; ++i)
    EXPECT(values[2 * i] == (10 + i) * 0.5f && values[2 * i + 1] == 3 * i + values[2 * i]);

  Point* points = allocate<Point>(count);
  for (long i = 0; i < count; ++i) points[i] = {float(i), 0, 1};
  torchops::transform(place, points, points + count, values, Mix{});
  torchops::transform(place, values, values + count, values, [] EITHER(float v) { return -v; });
  finish();
  for (long i = 0; i < count; ++i) EXPECT(values[i] == -(i + 1));

  // The CPU overload must accept host-only functions and types, even under nvcc.
  const std::vector<int> numbers{1, 22};
  std::vector<std::string> words(2);
  torchops::transform(torchops::Cpu{}, numbers.begin(), numbers.end(), words.begin(),
                      [](int n) { return std::to_string(n); });
  EXPECT(words[1] == "22");
  const std::vector<float> table{5, 6};
  torchops::transform(torchops::Cpu{}, values, values + count, values,
                      [table](float v) { return table[int(-v) % 2]; });
  EXPECT(values[0] == 6 && values[count - 1] == 5);
  std::puts("ok");
}
