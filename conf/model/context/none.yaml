# The tagger remembers nothing beyond its window.
name: none
