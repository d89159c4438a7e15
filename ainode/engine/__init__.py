"""What runs inside a request pool. With the native models, it needs only torch, numpy and safetensors."""
