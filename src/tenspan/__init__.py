"""tenspan"""
