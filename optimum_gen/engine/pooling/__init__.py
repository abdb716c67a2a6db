"""The engine of models that embed or rerank. Each text takes one step, and nothing is kept between steps."""
