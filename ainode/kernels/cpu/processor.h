// Facts about the processor that change how weights are prefetched. No result depends on them.
#pragma once

extern int is_amd;
extern int is_early_zen;  // Zen and Zen 2.
