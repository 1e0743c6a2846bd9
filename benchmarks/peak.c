// Twelve independent chains of multiply-adds keep every unit of a core busy.
#include <omp.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define CHAINS 12
#define STEPS 2000000

typedef float Vector __attribute__((vector_size(LANES * 4)));
volatile float seed = 0.5f, sink;

double flops_per_second(void) {
    const double start = omp_get_wtime();
#pragma omp parallel
    {
        const Vector factor = seed + (Vector){0};
        Vector chains[CHAINS];
        for (int i = 0; i < CHAINS; i++) chains[i] = factor + (float)i;
        for (int step = 0; step < STEPS; step++)
#pragma GCC unroll 12
            for (int i = 0; i < CHAINS; i++) chains[i] = chains[i] * factor + factor;
        for (int i = 0; i < CHAINS; i++)
            for (int lane = 0; lane < LANES; lane++) sink = chains[i][lane];
    }
    return 2.0 * LANES * CHAINS * STEPS * omp_get_max_threads() / (omp_get_wtime() - start);
}
