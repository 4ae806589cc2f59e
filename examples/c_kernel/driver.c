// Usage: kernel N K M < a-then-b > c
// This shares a process with the candidate, so it only moves data: it neither checks nor times.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void matmul(size_t n, size_t k, size_t m, const uint32_t *a, const uint32_t *b, uint32_t *c);

int main(int argc, char **argv) {
    if (argc != 4)
        return 2;
    size_t n = atol(argv[1]), k = atol(argv[2]), m = atol(argv[3]), cell = sizeof(uint32_t);
    uint32_t *a = malloc(n * k * cell), *b = malloc(k * m * cell), *c = malloc(n * m * cell);
    if (!a || !b || !c)
        return 2;
    if (fread(a, cell, n * k, stdin) != n * k || fread(b, cell, k * m, stdin) != k * m)
        return 2;
    memset(c, 0xA5, n * m * cell);  // a kernel must not rely on fresh memory being zero
    matmul(n, k, m, a, b, c);
    return fwrite(c, cell, n * m, stdout) != n * m;
}
