#include "processor.h"

int is_amd, is_early_zen;

#ifdef __x86_64__
#include <cpuid.h>
#include <string.h>

__attribute__((constructor)) static void identify(void) {
    unsigned signature, unused, maker[3];
    is_amd = __get_cpuid(0, &unused, &maker[0], &maker[2], &maker[1]) && !memcmp(maker, "AuthenticAMD", sizeof maker);
    // The family is the sum of two fields of the signature.
    is_early_zen = is_amd && __get_cpuid(1, &signature, &unused, &unused, &unused) && (signature >> 8 & 15) + (signature >> 20 & 255) == 0x17;
}
#endif
