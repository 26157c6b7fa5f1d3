"""The tests in a browser. They are a package so that they can share one server and one tab."""
