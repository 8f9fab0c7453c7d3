"""The evidence test: does a model use a quantity?"""
