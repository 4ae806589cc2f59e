#include <stddef.h>
#include <stdint.h>

// Set c (n by m) to a (n by k) times b (k by m), modulo 2^32. The matrices are row-major and do not
// overlap, and c starts out holding junk.
// EVOLVE-BLOCK-START
void matmul(size_t n, size_t k, size_t m, const uint32_t *a, const uint32_t *b, uint32_t *c) {
    for (size_t i = 0; i < n; i++) {
        for (size_t j = 0; j < m; j++) {
            uint32_t sum = 0;
            for (size_t p = 0; p < k; p++)
                sum += a[i * k + p] * b[p * m + j];
            c[i * m + j] = sum;
        }
    }
}
// EVOLVE-BLOCK-END
