"""Made from thrift/ by scripts/generate-stubs."""
