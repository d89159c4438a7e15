// `call LIBRARY FUNCTION IMAGE ARGUMENT...` calls one kernel on two threads, for a test that runs on another processor.
// IMAGE is a file that holds all the memory that the kernel reads and writes. It is mapped at a fixed address.
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int count, char **words) {
    void *library = dlopen(words[1], RTLD_NOW);
    if (!library) return fputs(dlerror(), stderr), 1;
    int image = open(words[3], O_RDWR);
    if (mmap((void *)ADDRESS, lseek(image, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, image, 0) == MAP_FAILED) return 2;
    int64_t a[13];
    for (int i = 0; i < 13; i++) a[i] = i + 4 < count ? atoll(words[i + 4]) : 2;  // The threads follow the given arguments.

    ((int (*)(int))dlsym(library, "begin_own_threads"))(2);
    typedef int64_t Word;
    void *kernel = dlsym(library, words[2]);
    if (!strcmp(words[2], "layer_norm"))
        return !((int (*)(Word, Word, Word, Word, Word, Word, Word, Word, float, int))kernel)(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], 1e-5f, 2);
    typedef int Kernel(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word);
    int done = ((Kernel *)kernel)(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], a[12]);
    return !done && strcmp(words[2], "read_quantiles");  // That one returns nothing.
}
