"""All that goes block by block over a little text: thresholds, repair, GPTQ and predictors."""
