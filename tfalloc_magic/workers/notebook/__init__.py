"""A notebook's cells in workers, one at a time, and the worker that is kept between them."""
