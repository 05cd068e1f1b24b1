"""One module a host, each translating its callbacks into calls on a run. None loads with `import hooklib`."""
