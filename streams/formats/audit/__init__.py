"""Each pool's decisions form a hash chain, which reveals modified, missing and reordered decisions."""
