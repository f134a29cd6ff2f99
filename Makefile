# Short for `python make.py TARGET`, which does the work.
PYTHON ?= python3

.PHONY: demo test lint docs bench soak

demo:
	$(PYTHON) make.py demo $(PHOTOS)

test lint docs bench soak:
	$(PYTHON) make.py $@ $(ARGS)
